//! Large numbers, as reports print them.

pub fn bytes(count: u64) -> String {
    scaled(count, "B")
}

/// To three digits, with a decimal prefix.
pub fn scaled(count: u64, unit: &str) -> String {
    let thousands = count.max(1).ilog10() / 3;
    let prefix = ["", "k", "M", "G", "T", "P", "E"][thousands as usize];
    let decimals = if thousands == 0 { 0 } else { 2 - count.ilog10() as usize % 3 };
    format!("{:.decimals$} {prefix}{unit}", count as f64 / 1e3f64.powi(thousands as i32))
}
