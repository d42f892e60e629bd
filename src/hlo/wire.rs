//! Edits a serialized module without decoding it.

use prost::DecodeError;
use prost::encoding::{DecodeContext, WireType, bytes, decode_key, skip_field};

/// The numbers of the fields that lead from an `HloModuleProto` to its computations, and from those to their instructions.
const INSTRUCTIONS: [u32; 2] = [3, 2];
const METADATA: u32 = 7;
const CUSTOM_CALL_TARGET: u32 = 28;

/// It is the same whichever lines recorded it.
pub fn without_metadata(hlo: &[u8]) -> Vec<u8> {
    edit_instructions(hlo, METADATA, &|_| None)
}

pub fn with_targets_renamed(hlo: &[u8], rename: impl Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    edit_instructions(hlo, CUSTOM_CALL_TARGET, &|target| Some(rename(target)))
}

/// Gives a field's new contents, or `None` to remove it.
type Edit<'a> = &'a dyn Fn(&[u8]) -> Option<Vec<u8>>;

fn edit_instructions(hlo: &[u8], field: u32, change: Edit) -> Vec<u8> {
    let [computations, instructions] = INSTRUCTIONS;
    edit(hlo, &[computations, instructions, field], change).ok().flatten().expect("markstep wrote the module")
}

fn edit(mut message: &[u8], path: &[u32], change: Edit) -> Result<Option<Vec<u8>>, DecodeError> {
    let Some((&wanted, rest)) = path.split_first() else { return Ok(change(message)) };
    let mut edited = Vec::with_capacity(message.len());
    while !message.is_empty() {
        let field = message;
        let (number, wire_type) = decode_key(&mut message)?;
        if number == wanted {
            let mut inner = Vec::new();
            bytes::merge(WireType::LengthDelimited, &mut inner, &mut message, DecodeContext::default())?;
            if let Some(inner) = edit(&inner, rest, change)? {
                bytes::encode(number, &inner, &mut edited);
            }
        } else {
            skip_field(wire_type, number, &mut message, DecodeContext::default())?;
            edited.extend(&field[..field.len() - message.len()]);
        }
    }
    Ok(Some(edited))
}
