//! Event files, which are read back here by the format's own rules.

use markstep::prelude::*;
use markstep::tensorboard::Writer;

use crate::helpers::*;

/// The messages of a file, whose checksums must hold.
fn records(log: &Writer) -> Vec<Vec<u8>> {
    let checksum = |bytes: &[u8]| {
        let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
        let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
        crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let bytes = std::fs::read(log.path()).unwrap();
    let mut rest = &bytes[..];
    let mut records = Vec::new();
    while let Some(len) = rest.first_chunk() {
        let (record, after) = rest[12..].split_at(u64::from_le_bytes(*len) as usize);
        assert!(rest[8..12] == checksum(len) && after[..4] == checksum(record));
        records.push(record.to_vec());
        rest = &after[4..];
    }
    records
}

#[test]
fn events_are_written_a_step_late_and_cut_no_step() {
    on_xla(|runtime| {
        let folder = tempfile::tempdir().unwrap();
        let log = Writer::create(folder.path().join("run")).unwrap();
        log.scalar("loss", Tensor::new([1f32, 2.0]).mean(..), 7);
        log.scalar("rate", 0.25, 7);
        log.histogram("h", &Tensor::new([-1f32, 3.0, 3.0, f32::NAN, f32::INFINITY]), 7);
        log.histogram("nothing", &Tensor::new([f32::NAN]), 7);
        mark_step().unwrap();
        assert_eq!((records(&log).len(), runtime.metrics().step_misses), (1, 1));
        log.flush().unwrap();

        let [version, loss, rate, histogram] = &records(&log)[..] else { panic!("there are four events") };
        assert!(version.ends_with(b"brain.Event:2"));
        // After its time, an event has its step, and a summary with one tag and value.
        assert_eq!(
            loss[9..],
            [&b"\x10\x07\x2a\x0d\x0a\x0b\x0a\x04loss\x15"[..], &1.5f32.to_le_bytes()].concat()
        );
        assert!(rate.ends_with(&0.25f32.to_le_bytes()));
        let fields = (1..)
            .zip([-1f64, 3.0, 3.0, 5.0, 19.0])
            .flat_map(|(tag, x): (u8, _)| [&[tag << 3 | 1][..], &x.to_le_bytes()].concat());
        let statistics = Vec::from_iter(fields);
        assert!(histogram.windows(statistics.len()).any(|bytes| bytes == statistics));
        assert!(histogram.ends_with(&2f64.to_le_bytes()));

        let error = Writer::create(log.path()).unwrap_err().to_string();
        assert!(error.contains("cannot write there"), "{error}");
    });
}
