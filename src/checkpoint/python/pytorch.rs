//! How `torch.save` describes a tensor: as a view of a storage, which lies outside the pickle.

use super::pickle::{Id, Object, Pickle, Value};
use super::view::View;
use crate::types::{DType, Shape, Type};

/// A class, a key and a shape are read again for each tensor. None is as long as this in a real file.
const MAX_DESCRIPTION: usize = 64;

/// By the name of its class of storage, or of its dtype. Also gives the bytes of an element, which legacy files count in.
fn element(name: &str) -> (Option<DType>, u64) {
    let dtype = match name.rsplit('.').next().unwrap_or(name).trim_end_matches("Storage") {
        "Bool" => DType::Bool,
        "Byte" | "Untyped" => DType::U8,
        "Char" => DType::I8,
        "Short" => DType::I16,
        "Int" => DType::I32,
        "uint32" => DType::U32,
        "Long" => DType::I64,
        "uint64" => DType::U64,
        "Half" => DType::F16,
        "BFloat16" => DType::BF16,
        "Float" => DType::F32,
        "Double" => DType::F64,
        "ComplexDouble" => return (None, 16),
        "ComplexFloat" => return (None, 8),
        "QInt32" => return (None, 4),
        _ => return (None, 1),
    };
    (Some(dtype), dtype.size() as u64)
}

/// What a pickle says of a storage.
pub struct Reference<'a> {
    pub key: &'a str,
    class: &'a str,
    /// The part that is meant, in elements. Before version 0.4, that could be less than the whole.
    offset: usize,
    len: Option<usize>,
}

impl<'a> Reference<'a> {
    pub fn at(pickle: &'a Pickle, id: Id) -> Option<Reference<'a>> {
        let Value::Persistent(fields) = pickle.values[id] else { return None };
        let &[kind, class, key, ref rest @ ..] = pickle.items(fields) else { return None };
        let class = pickle.text(class)?;
        let key = pickle.text(key)?;
        if pickle.text(kind) != Some("storage") || class.len().max(key.len()) > MAX_DESCRIPTION {
            return None;
        }
        let (offset, len) = match rest.get(2).map(|&part| pickle.items(part)) {
            Some(&[_, offset, len]) => (pickle.count(offset)?, pickle.count(len)),
            _ => (0, rest.get(1).and_then(|&len| pickle.count(len))),
        };
        Some(Reference { key, class, offset, len })
    }

    pub fn element_bytes(&self) -> u64 {
        element(self.class).1
    }

    /// A storage that was saved by itself is a tensor of one axis.
    pub fn as_tensor(&self) -> Result<(&'a str, View), String> {
        let len = self.len.ok_or("a storage without a size is not supported")?;
        self.view(self.class, 0, [len].into_iter().collect(), [1].into_iter().collect())
    }

    fn view(
        &self,
        dtype: &str,
        offset: usize,
        shape: Shape,
        strides: Shape,
    ) -> Result<(&'a str, View), String> {
        let dtype = element(dtype).0.ok_or_else(|| format!("{dtype} is not supported"))?;
        let ty = Type { dtype, shape };
        ty.check_limits()?;
        Ok((self.key, View { ty, offset: self.offset.saturating_add(offset), strides, is_big_endian: false }))
    }
}

pub struct Described<'a> {
    /// The key of its storage and its view of that, or why markstep cannot hold it.
    pub view: Result<(&'a str, View), String>,
    /// The attributes that it was given in Python.
    pub state: Option<Id>,
}

/// `None` if the object is no tensor.
pub fn tensor<'a>(pickle: &'a Pickle, object: &Object) -> Option<Described<'a>> {
    match (pickle.callee(object), pickle.arguments(object)) {
        (
            "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state",
            &[data, ref rest @ ..],
        ) => {
            let data = data_of(pickle, pickle.object(data)?)?;
            Some(Described { state: rest.get(2).copied().or(data.state), ..data })
        }
        _ => data_of(pickle, object),
    }
}

fn data_of<'a>(pickle: &'a Pickle, object: &Object) -> Option<Described<'a>> {
    match (pickle.callee(object), pickle.arguments(object)) {
        (
            "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type",
            &[rebuild, _, arguments, state],
        ) => {
            let Value::Global(rebuild) = &pickle.values[rebuild] else { return None };
            Some(Described { view: view(pickle, rebuild, pickle.items(arguments)), state: Some(state) })
        }
        (rebuild, arguments) if rebuild.starts_with("torch._utils._rebuild") => {
            Some(Described { view: view(pickle, rebuild, arguments), state: None })
        }
        _ => None,
    }
}

fn view<'a>(pickle: &'a Pickle, rebuild: &str, arguments: &[Id]) -> Result<(&'a str, View), String> {
    let unsupported = || format!("a tensor that `{rebuild}` makes from these arguments is not supported");
    let &[data, offset, shape, strides, ref rest @ ..] = arguments else { return Err(unsupported()) };
    let storage = Reference::at(pickle, data).ok_or_else(unsupported)?;
    // One more argument would say that the values are stored negated.
    let dtype = match (rebuild.strip_prefix("torch._utils._rebuild_tensor"), rest) {
        (Some(""), []) | (Some("_v2"), [_, _]) => Some(storage.class),
        (Some("_v3"), &[_, _, dtype]) => pickle.text(dtype).filter(|name| name.len() <= MAX_DESCRIPTION),
        _ => None,
    };
    let counts = |list: Id| {
        let list = Some(pickle.items(list)).filter(|list| list.len() <= MAX_DESCRIPTION)?;
        list.iter().map(|&item| pickle.count(item)).collect::<Option<Shape>>()
    };
    match (dtype, pickle.count(offset), counts(shape), counts(strides)) {
        (Some(dtype), Some(offset), Some(shape), Some(strides)) if shape.len() == strides.len() => {
            storage.view(dtype, offset, shape, strides)
        }
        _ => Err(unsupported()),
    }
}
