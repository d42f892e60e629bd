//! Python's pickles as plain data. What a pickle would call is only named, so nothing in it ever runs.
//!
//! It follows the opcodes of protocols 1 to 5, as `pickletools` lists them.

use std::io::{self, BufRead};

use rustc_hash::FxHashMap;
use serde_json::Value as Json;

use crate::checkpoint::layout::{invalid, number, read_bytes};

const STOP: u8 = b'.';
/// No real global has a longer name, and a pickle could repeat one without end.
const MAX_NAME: usize = 256;

/// A value's position in its pickle. Values may be shared, and may hold themselves.
pub type Id = usize;

pub enum Value {
    /// `None`, a boolean, a number or a string.
    Plain(Json),
    /// Or a string that is not UTF-8, which is how Python 2 held bytes.
    Bytes(Vec<u8>),
    /// A module and a name in it, joined by a dot.
    Global(String),
    /// Or a tuple, or a set.
    List(Vec<Id>),
    /// Each key, followed by its value.
    Dict(Vec<Id>),
    Object(Box<Object>),
    /// Stands for something that is stored outside the pickle.
    Persistent(Id),
}

/// What a call would have made, and what it would then have been given.
#[derive(Default)]
pub struct Object {
    pub callee: Id,
    pub arguments: Option<Id>,
    pub keywords: Option<Id>,
    pub state: Option<Id>,
    /// Appended, as to a list.
    pub items: Vec<Id>,
    /// Assigned, as in a dictionary: each key, followed by its value.
    pub pairs: Vec<Id>,
}

pub struct Pickle {
    pub values: Vec<Value>,
    pub root: Id,
    /// The number of its opcodes, or of its bytes in the file if compression has made that less.
    pub size: usize,
    /// Of all the opcodes' arguments.
    pub bytes: usize,
}

impl Pickle {
    /// Reads no further than its end.
    pub fn read(file: &mut dyn BufRead) -> io::Result<Pickle> {
        let mut machine = Machine::default();
        let mut opcodes = 0;
        let mut bytes = 0;
        loop {
            let (opcode, argument) = instruction(file)?;
            if opcode == STOP {
                return Ok(Pickle { root: machine.pop()?, values: machine.values, size: opcodes, bytes });
            }
            opcodes += 1;
            bytes += if let Argument::Bytes(own) = &argument { own.len() } else { 0 };
            machine.run(opcode, argument)?;
        }
    }

    /// Of a list or a dictionary. Anything else has none.
    pub fn items(&self, id: Id) -> &[Id] {
        if let Value::List(items) | Value::Dict(items) = &self.values[id] { items } else { &[] }
    }

    pub fn plain(&self, id: Id) -> Option<&Json> {
        if let Value::Plain(plain) = &self.values[id] { Some(plain) } else { None }
    }

    /// Of a string or a global.
    pub fn text(&self, id: Id) -> Option<&str> {
        text(&self.values[id])
    }

    pub fn count(&self, id: Id) -> Option<usize> {
        self.plain(id)?.as_u64()?.try_into().ok()
    }

    pub fn object(&self, id: Id) -> Option<&Object> {
        if let Value::Object(object) = &self.values[id] { Some(object) } else { None }
    }

    /// The name of the class or the function that makes an object.
    pub fn callee(&self, object: &Object) -> &str {
        // PyTorch's legacy format stores the class of a module beside its source.
        let global = match self.values[object.callee] {
            Value::Persistent(id) => self.items(id).get(1).copied().unwrap_or(id),
            _ => object.callee,
        };
        if let Value::Global(name) = &self.values[global] { name } else { "object" }
    }

    pub fn arguments(&self, object: &Object) -> &[Id] {
        object.arguments.map_or(&[], |id| self.items(id))
    }
}

/// Whether the pickle ends within `limit` opcodes. Finding out keeps none of its values.
pub fn ends_within(file: &mut dyn BufRead, limit: u64) -> io::Result<bool> {
    for _ in 0..limit {
        if instruction(file)?.0 == STOP {
            return Ok(true);
        }
    }
    Ok(false)
}

/// JSON has no infinity and no NaN, so those become strings.
pub fn float(value: f64) -> Json {
    if value.is_finite() { value.into() } else { value.to_string().into() }
}

fn integer(value: Option<i128>) -> Json {
    value.and_then(serde_json::Number::from_i128).map_or_else(|| "<a large integer>".into(), Json::Number)
}

fn text(value: &Value) -> Option<&str> {
    match value {
        Value::Plain(plain) => plain.as_str(),
        Value::Global(name) => Some(name),
        _ => None,
    }
}

fn malformed<T>() -> io::Result<T> {
    invalid("its pickle is malformed")
}

enum Argument {
    None,
    Number(u64),
    Bytes(Vec<u8>),
}

fn instruction(file: &mut dyn BufRead) -> io::Result<(u8, Argument)> {
    let opcode = number(file, 1)? as u8;
    let counted = |file: &mut dyn BufRead, width: usize| {
        let len = number(file, width)?;
        read_bytes(file, len).map(Argument::Bytes)
    };
    let argument = match opcode {
        b'K' | b'q' | b'h' | 0x80 | 0x82 => Argument::Number(number(file, 1)?),
        b'M' | 0x83 => Argument::Number(number(file, 2)?),
        b'J' | b'r' | b'j' | 0x84 => Argument::Number(number(file, 4)?),
        b'G' | 0x95 => Argument::Number(number(file, 8)?),
        b'C' | b'U' | 0x8a | 0x8c => counted(file, 1)?,
        b'B' | b'T' | b'X' | 0x8b => counted(file, 4)?,
        0x8d | 0x8e | 0x96 => counted(file, 8)?,
        b'I' | b'L' => Argument::Bytes(line(file)?),
        b'c' | b'i' => Argument::Bytes([line(file)?, line(file)?].join(&b'.')),
        _ => Argument::None,
    };
    Ok((opcode, argument))
}

fn line(file: &mut dyn BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    file.read_until(b'\n', &mut line)?;
    if line.pop() == Some(b'\n') { Ok(line) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn global(name: Vec<u8>) -> io::Result<Value> {
    match String::from_utf8(name) {
        Ok(name) if name.len() <= 2 * MAX_NAME => Ok(Value::Global(name)),
        _ => malformed(),
    }
}

#[derive(Default)]
struct Machine {
    values: Vec<Value>,
    stack: Vec<Id>,
    /// The height of the stack at each.
    marks: Vec<usize>,
    memo: FxHashMap<u64, Id>,
}

impl Machine {
    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().map_or_else(malformed, Ok)
    }

    /// `count` values, or else those since the last mark.
    fn take(&mut self, count: Option<usize>) -> io::Result<Vec<Id>> {
        let start = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop(),
        };
        match start {
            Some(start) if start <= self.stack.len() => Ok(self.stack.split_off(start)),
            _ => malformed(),
        }
    }

    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().map_or_else(malformed, Ok)
    }

    fn add(&mut self, value: Value) -> Id {
        self.values.push(value);
        self.values.len() - 1
    }

    /// `list_of` picks the list of an object that the values join.
    fn extend(&mut self, count: Option<usize>, list_of: fn(&mut Object) -> &mut Vec<Id>) -> io::Result<()> {
        let new = self.take(count)?;
        let top = self.top()?;
        match &mut self.values[top] {
            Value::List(items) | Value::Dict(items) => items.extend(new),
            Value::Object(object) => list_of(object).extend(new),
            _ => return malformed(),
        }
        Ok(())
    }

    /// Protocol 1 makes an instance by a call that names its class, the built-in one that it extends, and that one's value.
    fn call(&self, callee: Id, arguments: Id) -> Object {
        if text(&self.values[callee]) == Some("copy_reg._reconstructor")
            && let Value::List(list) = &self.values[arguments]
            && let &[class, base, value] = &list[..]
            && matches!(text(&self.values[base]), Some("__builtin__.object" | "__builtin__.tuple"))
        {
            return Object { callee: class, arguments: Some(value), ..Object::default() };
        }
        Object { callee, arguments: Some(arguments), ..Object::default() }
    }

    fn run(&mut self, opcode: u8, argument: Argument) -> io::Result<()> {
        match (opcode, argument) {
            (0x80 | 0x95, _) => {}
            (b'(', _) => self.marks.push(self.stack.len()),
            (b'0', _) => drop(self.pop()?),
            (b'1', _) => drop(self.take(None)?),
            (b'2', _) => self.stack.push(self.top()?),
            (b'q' | b'r', Argument::Number(key)) => drop(self.memo.insert(key, self.top()?)),
            (0x94, _) => drop(self.memo.insert(self.memo.len() as u64, self.top()?)),
            (b'h' | b'j', Argument::Number(key)) => {
                self.stack.push(self.memo.get(&key).copied().map_or_else(malformed, Ok)?);
            }
            (b'a', _) => self.extend(Some(1), |object| &mut object.items)?,
            (b'e' | 0x90, _) => self.extend(None, |object| &mut object.items)?,
            (b's', _) => self.extend(Some(2), |object| &mut object.pairs)?,
            (b'u', _) => self.extend(None, |object| &mut object.pairs)?,
            (b'b', _) => {
                let state = self.pop()?;
                let top = self.top()?;
                if let Value::Object(object) = &mut self.values[top] {
                    object.state = Some(state);
                }
            }
            (opcode, argument) => {
                let value = self.make(opcode, argument)?;
                let id = self.add(value);
                self.stack.push(id);
            }
        }
        Ok(())
    }

    fn make(&mut self, opcode: u8, argument: Argument) -> io::Result<Value> {
        Ok(match (opcode, argument) {
            (b'N', _) => Value::Plain(Json::Null),
            (0x88 | 0x89, _) => Value::Plain((opcode == 0x88).into()),
            (b'K' | b'M', Argument::Number(value)) => Value::Plain(value.into()),
            (b'J', Argument::Number(bits)) => Value::Plain((bits as i32).into()),
            (b'G', Argument::Number(bits)) => Value::Plain(float(f64::from_bits(bits.swap_bytes()))),
            (0x8a | 0x8b, Argument::Bytes(bytes)) => {
                let sign = -i128::from(bytes.last() >= Some(&0x80));
                let whole = bytes.iter().rev().fold(sign, |whole, &byte| whole << 8 | i128::from(byte));
                Value::Plain(integer((bytes.len() <= size_of::<i128>()).then_some(whole)))
            }
            (b'I' | b'L', Argument::Bytes(digits)) => Value::Plain(match str::from_utf8(&digits) {
                Ok("00") => false.into(),
                Ok("01") => true.into(),
                Ok(digits) => integer(digits.trim_end_matches('L').parse().ok()),
                Err(_) => return malformed(),
            }),
            (b'U' | b'T' | b'X' | 0x8c | 0x8d, Argument::Bytes(bytes)) => match String::from_utf8(bytes) {
                Ok(text) => Value::Plain(text.into()),
                Err(not_text) => Value::Bytes(not_text.into_bytes()),
            },
            (b'B' | b'C' | 0x8e | 0x96, Argument::Bytes(bytes)) => Value::Bytes(bytes),
            (b')' | b']' | 0x8f, _) => Value::List(Vec::new()),
            (b'}', _) => Value::Dict(Vec::new()),
            (b't' | b'l' | 0x91, _) => Value::List(self.take(None)?),
            (b'd', _) => Value::Dict(self.take(None)?),
            (0x85..=0x87, _) => Value::List(self.take(Some(usize::from(opcode - 0x84)))?),
            (b'c', Argument::Bytes(name)) => global(name)?,
            (0x82..=0x84, Argument::Number(code)) => Value::Global(format!("extension {code}")),
            (0x93, _) => {
                let parts = self.take(Some(2))?.into_iter().filter_map(|id| text(&self.values[id]));
                Value::Global(Vec::from_iter(parts.filter(|part| part.len() <= MAX_NAME)).join("."))
            }
            (b'R', _) => {
                let parts = self.take(Some(2))?;
                Value::Object(Box::new(self.call(parts[0], parts[1])))
            }
            (0x81 | 0x92, _) => {
                let parts = self.take(Some(if opcode == 0x92 { 3 } else { 2 }))?;
                let keywords = parts.get(2).copied();
                Value::Object(Box::new(Object {
                    callee: parts[0],
                    arguments: Some(parts[1]),
                    keywords,
                    ..Object::default()
                }))
            }
            // Python 2's old classes.
            (b'o' | b'i', argument) => {
                let mut parts = self.take(None)?;
                let callee = match argument {
                    Argument::Bytes(name) => self.add(global(name)?),
                    _ if parts.is_empty() => return malformed(),
                    _ => parts.remove(0),
                };
                let arguments = Some(self.add(Value::List(parts)));
                Value::Object(Box::new(Object { callee, arguments, ..Object::default() }))
            }
            (b'Q', _) => Value::Persistent(self.pop()?),
            _ => {
                return invalid(format!(
                    "its pickle has the opcode {opcode:#04x}, which `torch.save` does not write"
                ));
            }
        })
    }
}
