//! What each value of a pickle is to its reader: a tensor, a piece of metadata, or a holder of further values.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use serde_json::Value as Json;

use super::pickle::{Id, Object, Pickle, Value};
use super::view::View;
use super::{numpy, pytorch};

/// A longer list of plain values is one piece of metadata, since a name for each would take many times its memory.
const MAX_NAMED_ITEMS: usize = 1 << 16;
/// The fields in which a `torch.nn.Module` keeps what its `state_dict` names directly.
const MODULE_FIELDS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

/// Where a tensor's bytes are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source<'a> {
    /// The storage with this key.
    Outside(&'a str),
    /// This value of the pickle.
    Inside(Id),
}

/// What gets the value's own name.
pub enum Own<'a> {
    Nothing,
    /// Or why markstep cannot hold it.
    Tensor(Result<(Source<'a>, View), String>),
    Plain(Cow<'a, Json>),
    PlainList(&'a [Id]),
}

/// Values, each with the last part of its name.
pub type Children<'a> = Vec<(Cow<'a, str>, Id)>;

/// Stands in the metadata for what has no value there.
pub fn placeholder(what: impl std::fmt::Display) -> Own<'static> {
    Own::Plain(Cow::Owned(format!("<{what}>").into()))
}

pub fn of(pickle: &Pickle, id: Id) -> (Own<'_>, Children<'_>) {
    let own = match &pickle.values[id] {
        Value::Plain(plain) => Own::Plain(Cow::Borrowed(plain)),
        Value::Bytes(_) => placeholder("bytes"),
        Value::Global(name) => placeholder(name),
        Value::Persistent(_) => match pytorch::Reference::at(pickle, id) {
            Some(storage) => outside(storage.as_tensor()),
            None => placeholder("a reference to something outside the pickle"),
        },
        Value::List(items) if is_one_piece(pickle, items) => Own::PlainList(items),
        Value::List(items) => return (Own::Nothing, numbered("", items)),
        Value::Dict(pairs) => return collection(keyed(pickle, pairs)),
        Value::Object(object) => return of_object(pickle, object),
    };
    (own, Vec::new())
}

fn is_one_piece(pickle: &Pickle, items: &[Id]) -> bool {
    items.is_empty()
        || (items.len() > MAX_NAMED_ITEMS && items.iter().all(|&item| pickle.plain(item).is_some()))
}

fn outside(view: Result<(&str, View), String>) -> Own<'_> {
    Own::Tensor(view.map(|(key, view)| (Source::Outside(key), view)))
}

/// An empty one would otherwise leave no name.
fn collection(children: Children<'_>) -> (Own<'_>, Children<'_>) {
    let own = if children.is_empty() {
        Own::Plain(Cow::Owned(Json::Object(Default::default())))
    } else {
        Own::Nothing
    };
    (own, children)
}

fn numbered(prefix: &str, items: &[Id]) -> Children<'static> {
    items.iter().enumerate().map(|(position, &item)| (format!("{prefix}{position}").into(), item)).collect()
}

fn keyed<'a>(pickle: &'a Pickle, pairs: &[Id]) -> Children<'a> {
    let mut children = Children::new();
    for (position, &[key, value]) in pairs.as_chunks().0.iter().enumerate() {
        match pickle.plain(key) {
            Some(Json::String(key)) => children.push((key.into(), value)),
            Some(key) => children.push((key.to_string().into(), value)),
            None => children.extend([
                (format!("{position}.key").into(), key),
                (format!("{position}.value").into(), value),
            ]),
        }
    }
    children
}

/// The children of a list, a dictionary or an `OrderedDict`, for a holder that names them as its own.
fn entries(pickle: &Pickle, id: Id) -> Option<Children<'_>> {
    match &pickle.values[id] {
        Value::List(items) => Some(numbered("", items)),
        Value::Dict(pairs) => Some(keyed(pickle, pairs)),
        Value::Object(object) if pickle.callee(object) == "collections.OrderedDict" => {
            match pickle.arguments(object) {
                &[pairs] => Some(passed_pairs(pickle, pairs)),
                _ => Some(keyed(pickle, &object.pairs)),
            }
        }
        _ => None,
    }
}

/// An object's attributes.
fn fields(pickle: &Pickle, state: Option<Id>) -> Children<'_> {
    let Some(state) = state else { return Vec::new() };
    let is_dictionary = |id: &Id| matches!(pickle.values[*id], Value::Dict(_));
    let is_none = |id: &Id| pickle.plain(*id) == Some(&Json::Null);
    let dictionaries = match (&pickle.values[state], pickle.items(state)) {
        (Value::Dict(_), _) => std::slice::from_ref(&state),
        // An object with slots has a second dictionary for those.
        (_, both @ [_, _]) if both.iter().all(|id| is_dictionary(id) || is_none(id)) => both,
        _ => return vec![("state".into(), state)],
    };
    dictionaries.iter().flat_map(|&dictionary| keyed(pickle, pickle.items(dictionary))).collect()
}

fn of_object<'a>(pickle: &'a Pickle, object: &'a Object) -> (Own<'a>, Children<'a>) {
    if let Some(tensor) = pytorch::tensor(pickle, object) {
        return (outside(tensor.view), fields(pickle, tensor.state));
    }
    if let Some(array) = numpy::array(pickle, object) {
        let own = Own::Tensor(array.view.map(|view| (Source::Inside(array.data), view)));
        return (own, numbered("", pickle.items(array.data)));
    }
    if let Some(number) = numpy::scalar(pickle, object) {
        return (Own::Plain(Cow::Owned(number)), Vec::new());
    }
    let callee = pickle.callee(object);
    if callee == numpy::ENCODE {
        return (placeholder("bytes"), Vec::new());
    }
    let mut children = numbered("", &object.items);
    children.extend(keyed(pickle, &object.pairs));
    let mut attributes = fields(pickle, object.state);
    if !children.is_empty() {
        // Some dictionaries keep each item as an attribute too.
        let items: FxHashMap<&str, Id> = children.iter().map(|(key, id)| (&**key, *id)).collect();
        let is_same = |a: Id, b: Id| {
            a == b || pickle.plain(a).is_some_and(|it| !it.is_string() && pickle.plain(b) == Some(it))
        };
        attributes.retain(|(key, id)| items.get(&**key).is_none_or(|&item| !is_same(item, *id)));
    }
    let class = callee.rsplit('.').next().unwrap_or(callee);
    let is_wrapper = matches!(class, "UserDict" | "IterableUserDict" | "UserList");
    for (key, id) in attributes {
        let is_inlined = MODULE_FIELDS.contains(&&*key) || (is_wrapper && key == "data");
        match is_inlined.then(|| entries(pickle, id)).flatten() {
            Some(entries) => children.extend(entries),
            // A `state_dict` notes there which version of each layer's code wrote it.
            None if class == "OrderedDict" && key == "_metadata" => {}
            None => children.push((key, id)),
        }
    }
    let arguments = pickle.arguments(object);
    match (class, arguments) {
        ("OrderedDict", &[pairs]) => children.extend(passed_pairs(pickle, pairs)),
        ("Counter" | "set" | "frozenset", &[contents]) => {
            children.extend(entries(pickle, contents).unwrap_or_default())
        }
        // Their arguments are a function that makes items, and a limit on them.
        ("OrderedDict" | "defaultdict" | "deque", _) => {}
        _ if is_wrapper => {}
        _ => {
            let prefix = if children.is_empty() { "" } else { "arguments." };
            children.extend(numbered(prefix, arguments));
            children.extend(keyed(pickle, object.keywords.map_or(&[], |keywords| pickle.items(keywords))));
            return (placeholder(callee), children);
        }
    }
    collection(children)
}

/// Python 2 passed an `OrderedDict` a list of its pairs.
fn passed_pairs(pickle: &Pickle, list: Id) -> Children<'_> {
    let pairs = pickle.items(list).iter().filter_map(|&pair| pickle.items(pair).first_chunk::<2>());
    keyed(pickle, &Vec::from_iter(pairs.flatten().copied()))
}
