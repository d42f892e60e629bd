//! TensorBoard's file format: the fields that are used of its `Event` message, in TFRecord's frames.

use std::time::SystemTime;

use prost::{Message, Oneof};

#[derive(Message)]
pub struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Entry>,
}

#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(oneof = "Value", tags = "2, 5")]
    value: Option<Value>,
}

#[derive(Oneof)]
pub enum Value {
    #[prost(float, tag = "2")]
    Scalar(f32),
    #[prost(message, tag = "5")]
    Histogram(Histogram),
}

#[derive(Message)]
pub struct Histogram {
    #[prost(double, tag = "1")]
    least: f64,
    #[prost(double, tag = "2")]
    greatest: f64,
    #[prost(double, tag = "3")]
    count: f64,
    #[prost(double, tag = "4")]
    sum: f64,
    #[prost(double, tag = "5")]
    sum_of_squares: f64,
    /// Where each bin ends.
    #[prost(double, repeated, tag = "6")]
    limits: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    counts: Vec<f64>,
}

/// In seconds since 1970.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Histogram {
    /// From equal bins. `None` if they are all empty.
    pub fn new(statistics: &[f64], counts: &[f64]) -> Option<Histogram> {
        let &[least, greatest, sum, sum_of_squares] = statistics.first_chunk()?;
        let count = counts.iter().sum();
        let limit = |bin: usize| least + (greatest - least) * bin as f64 / counts.len() as f64;
        let limits = (1..=counts.len()).map(limit).collect();
        (count > 0.0).then(|| Histogram {
            least,
            greatest,
            count,
            sum,
            sum_of_squares,
            limits,
            counts: counts.into(),
        })
    }
}

impl Event {
    pub fn first() -> Event {
        Event { wall_time: now(), file_version: Some("brain.Event:2".into()), ..Event::default() }
    }

    pub fn of(tag: String, step: u64, value: Value) -> Event {
        let summary = Summary { entries: vec![Entry { tag, value: Some(value) }] };
        Event { wall_time: now(), step: step as i64, file_version: None, summary: Some(summary) }
    }

    /// Its length and its bytes, each followed by a checksum.
    pub fn record(&self) -> Vec<u8> {
        let bytes = self.encode_to_vec();
        let len = (bytes.len() as u64).to_le_bytes();
        [&len[..], &checksum(&len), &bytes, &checksum(&bytes)].concat()
    }
}

/// CRC-32C, masked as TFRecord does.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    static CASTAGNOLI: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    CASTAGNOLI.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
