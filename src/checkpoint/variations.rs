//! Which sizes of a run's steps vary, as metadata. That decides how they are padded, and so how their sums round.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::ir::Fingerprint;
use crate::passes::pad::{Class, Quantity, Variation, Variations};

/// A form's hash, the class of each quantity, and the classes.
type SavedForm = (u128, Vec<u32>, Vec<SavedClass>);
/// Whether it is of sizes, its first value, and whether it varies.
type SavedClass = (bool, u64, bool);

/// A checksum, a space and JSON. Other numbers could ask for padding that makes no sense, and nothing else could tell.
pub fn to_text(variations: &Variations) -> String {
    let class = |class: &Class| match class.first {
        Quantity::Size(size) => (true, size as u64, class.varies),
        Quantity::Setting(bits) => (false, bits, class.varies),
    };
    let form = |(form, it): &(Fingerprint, Arc<Variation>)| -> SavedForm {
        (form.0, it.class_of.clone(), it.classes.iter().map(class).collect())
    };
    let json =
        serde_json::to_string(&Vec::from_iter(variations.iter().map(form))).expect("they are only numbers");
    format!("{} {json}", checksum(&json))
}

pub fn from_text(text: &str) -> Result<Variations, String> {
    let (_, json) = (text.split_once(' ').filter(|(sum, json)| *sum == checksum(json)))
        .ok_or("it does not match its checksum")?;
    let forms: Vec<SavedForm> = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let class = |(is_size, value, varies): SavedClass| Class {
        first: if is_size { Quantity::Size(value as usize) } else { Quantity::Setting(value) },
        varies,
    };
    let form = |(form, class_of, classes): SavedForm| {
        if class_of.iter().any(|&number| number as usize >= classes.len()) {
            return Err("it names a class that it lacks".to_string());
        }
        let classes = classes.into_iter().map(class).collect();
        Ok((Fingerprint(form), Arc::new(Variation { class_of, classes })))
    };
    forms.into_iter().map(form).collect()
}

fn checksum(json: &str) -> String {
    format!("{:016x}", xxh3_64(json.as_bytes()))
}
