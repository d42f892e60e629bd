//! NumPy's arrays: in the `.npy` format, of versions 1 to 3, and as a pickle holds them.

use std::io::{self, Read};

use serde_json::Value as Json;

use super::literal::{self, Literal};
use super::pickle::{self, Id, Object, Pickle, Value};
use super::view::View;
use crate::checkpoint::layout::{invalid, number, read_bytes};
use crate::types::{DType, Number, Shape, Type};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself refuses more than 10,000.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// No dtype's code, and no shape, is as long as this.
const MAX_DESCRIPTION: usize = 64;

pub struct Header {
    /// The array, or why markstep cannot hold it.
    pub view: Result<View, String>,
    /// Where its data starts.
    pub len: u64,
}

pub fn read_header(file: &mut dyn Read) -> io::Result<Header> {
    let width = match read_bytes(file, 8)?.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        _ => return invalid("it holds an array that is not in NumPy's format 1, 2 or 3"),
    };
    let len = number(file, width)?;
    if len > MAX_HEADER_BYTES {
        return invalid(format!(
            "it holds an array whose header is past the limit of {MAX_HEADER_BYTES} bytes"
        ));
    }
    match described(&read_bytes(file, len)?) {
        Some(view) => Ok(Header { view, len: 8 + width as u64 + len }),
        None => invalid("it holds an array whose header is malformed"),
    }
}

/// `None` if the header is malformed.
fn described(header: &[u8]) -> Option<Result<View, String>> {
    let entries = literal::dictionary(header)?;
    let entry =
        |wanted: &str| entries.iter().rfind(|(key, _)| *key == wanted.as_bytes()).map(|(_, value)| value);
    let Literal::Sequence(sizes) = entry("shape")? else { return None };
    let &Literal::Bool(is_column_major) = entry("fortran_order")? else { return None };
    let size =
        |size: &Literal| if let &Literal::Count(size) = size { usize::try_from(size).ok() } else { None };
    let shape: Shape = sizes.iter().map(size).collect::<Option<_>>()?;
    Some(match entry("descr")? {
        Literal::Text(code) => view(str::from_utf8(code).ok()?, &shape, is_column_major),
        _ => Err("an array of records is not supported".into()),
    })
}

/// `code` is a dtype as NumPy spells it, such as `<f4`.
fn view(code: &str, shape: &[usize], is_column_major: bool) -> Result<View, String> {
    let dtype = match code.strip_prefix(['<', '>', '|', '=']).unwrap_or(code) {
        "b1" => DType::Bool,
        "u1" => DType::U8,
        "i1" => DType::I8,
        "i2" => DType::I16,
        "i4" => DType::I32,
        "u4" => DType::U32,
        "i8" => DType::I64,
        "u8" => DType::U64,
        "f2" => DType::F16,
        "bfloat16" => DType::BF16,
        "f4" => DType::F32,
        "f8" => DType::F64,
        _ => return Err(format!("NumPy's dtype {code} is not supported")),
    };
    let ty = Type::new(dtype, shape);
    ty.check_limits()?;
    Ok(View::dense(ty, !is_column_major, code.starts_with('>')))
}

/// An array in a pickle.
pub struct Pickled {
    /// Or why markstep cannot hold it.
    pub view: Result<View, String>,
    /// Its [`bytes`], or a list of objects.
    pub data: Id,
}

/// `None` if the object is no array.
pub fn array(pickle: &Pickle, object: &Object) -> Option<Pickled> {
    let state = object.state.map_or(&[][..], |state| pickle.items(state));
    let (shape, dtype, is_column_major, data) =
        match (function(pickle, object)?, pickle.arguments(object), state) {
            ("_reconstruct", _, &[_, shape, dtype, order, data]) => {
                (shape, dtype, pickle.plain(order)?.as_bool()?, data)
            }
            ("_frombuffer", &[data, dtype, shape, order], _) => {
                (shape, dtype, pickle.text(order)? == "F", data)
            }
            _ => return None,
        };
    let shape = Some(pickle.items(shape)).filter(|shape| shape.len() <= MAX_DESCRIPTION)?;
    let shape: Shape = shape.iter().map(|&size| pickle.count(size)).collect::<Option<_>>()?;
    Some(Pickled { view: view(&code(pickle, dtype)?, &shape, is_column_major), data })
}

/// `None` if the object is no number of NumPy's that markstep can hold.
pub fn scalar(pickle: &Pickle, object: &Object) -> Option<Json> {
    let ("scalar", &[dtype, data]) = (function(pickle, object)?, pickle.arguments(object)) else {
        return None;
    };
    let view = view(&code(pickle, dtype)?, &[], false).ok()?;
    let bytes = Vec::from_iter(bytes(pickle, data)?.take(view.ty.bytes()));
    let literal = view.fits(bytes.len()).then(|| view.take(bytes))?.ok()?;
    Some(match (view.ty.dtype, literal.number(0)) {
        (DType::Bool, _) => (literal.bytes() != [0]).into(),
        (_, Number::Float(value)) => pickle::float(value),
        (_, Number::Int(value)) => serde_json::Number::from_i128(value)?.into(),
    })
}

/// The name of the function that makes an object, if it is NumPy's. Their modules vary with its version.
fn function<'a>(pickle: &'a Pickle, object: &Object) -> Option<&'a str> {
    pickle.callee(object).strip_prefix("numpy.")?.rsplit('.').next()
}

/// That of a pickled dtype, whose state has the order of its bytes.
fn code(pickle: &Pickle, dtype: Id) -> Option<String> {
    let dtype = pickle.object(dtype)?;
    let order = pickle.text(*pickle.items(dtype.state?).get(1)?)?;
    let kind = pickle.text(*pickle.arguments(dtype).first()?)?;
    (order.len() + kind.len() <= MAX_DESCRIPTION).then(|| format!("{order}{kind}"))
}

/// Before protocol 3, Python pickles bytes as a call that encodes a string, whose characters are their numbers.
pub const ENCODE: &str = "_codecs.encode";

/// `None` if the value is not bytes.
pub fn bytes(pickle: &Pickle, id: Id) -> Option<Box<dyn Iterator<Item = u8> + '_>> {
    Some(match &pickle.values[id] {
        Value::Bytes(bytes) => Box::new(bytes.iter().copied()),
        Value::Plain(text) => Box::new(text.as_str()?.bytes()),
        Value::Object(call) => match (pickle.callee(call), pickle.arguments(call)) {
            (ENCODE, &[text, _]) => Box::new(pickle.text(text)?.chars().map(|number| number as u8)),
            ("__builtin__.bytes", []) => Box::new(std::iter::empty()),
            _ => return None,
        },
        _ => return None,
    })
}
