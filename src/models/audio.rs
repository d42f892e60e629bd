//! Sound, and its spectrogram on the mel scale.

use std::ops::RangeInclusive;
use std::path::Path;

use hound::{SampleFormat, WavReader};
use rubato::{Resampler, SincFixedIn, SincInterpolationParameters, SincInterpolationType, WindowFunction};

use crate::fft::{StftOptions, hann_window, stft};
use crate::tensor::{Keep, Tensor, lit};
use crate::types::{Error, Result};

/// The samples in a second of what Whisper hears.
pub const RATE: u32 = 16_000;
/// The samples of a frame, and those from one frame to the next.
const FRAME: usize = 400;
pub const HOP: usize = 160;
/// From a much lower rate, a small file would become a vast number of samples.
const RATES: RangeInclusive<u32> = 1_000..=768_000;

/// One channel of sound, at 16 kHz.
#[derive(Clone, Debug, PartialEq)]
pub struct Audio(Vec<f32>);

impl Audio {
    /// Reads a WAV file of integers or floats, at any rate from 1 to 768 kHz. Its channels are mixed.
    pub fn open(path: impl AsRef<Path>) -> Result<Audio> {
        let path = path.as_ref();
        let unreadable = |cause| Error::in_file(path, format!("cannot read it as a WAV file: {cause}"));
        let reader = WavReader::open(path).map_err(unreadable)?;
        let format = reader.spec();
        if !RATES.contains(&format.sample_rate) {
            return Err(Error::in_file(
                path,
                format!("its rate of {} Hz is not from 1 to 768 kHz", format.sample_rate),
            ));
        }
        let full_scale = 2f32.powi(i32::from(format.bits_per_sample) - 1);
        let samples: hound::Result<Vec<f32>> = match format.sample_format {
            SampleFormat::Float => reader.into_samples().collect(),
            SampleFormat::Int => {
                reader.into_samples::<i32>().map(|sample| Ok(sample? as f32 / full_scale)).collect()
            }
        };
        let mixed = |frame: &[f32]| frame.iter().sum::<f32>() / frame.len() as f32;
        let mono = samples.map_err(unreadable)?.chunks(format.channels.into()).map(mixed).collect();
        Ok(Audio::from_samples(mono, format.sample_rate))
    }

    /// From samples between -1 and 1, of which a second has `rate`.
    ///
    /// # Panics
    /// Unless the rate is from 1 to 768 kHz.
    #[track_caller]
    pub fn from_samples(samples: Vec<f32>, rate: u32) -> Audio {
        assert!(RATES.contains(&rate), "Audio: the rate must be from 1 to 768 kHz, got {rate} Hz");
        Audio(if rate == RATE { samples } else { resampled(samples, f64::from(RATE) / f64::from(rate)) })
    }

    /// Its samples.
    pub fn samples(&self) -> &[f32] {
        &self.0
    }
}

fn resampled(mut samples: Vec<f32>, ratio: f64) -> Vec<f32> {
    const TAPS: usize = 256;
    let len = (samples.len() as f64 * ratio).round() as usize;
    // The filter must run past the end.
    samples.resize(samples.len() + 2 * TAPS, 0.0);
    let filter = SincInterpolationParameters {
        sinc_len: TAPS,
        f_cutoff: 0.95,
        oversampling_factor: 128,
        interpolation: SincInterpolationType::Linear,
        window: WindowFunction::BlackmanHarris2,
    };
    let mut resampler =
        SincFixedIn::new(ratio, 1.0, filter, samples.len(), 1).expect("the ratio is positive");
    let mut resampled = resampler.process(&[samples], None).expect("it is one whole chunk").swap_remove(0);
    resampled.resize(len, 0.0);
    resampled
}

/// Whisper's features: from `[batch, samples]` to `[batch, bins, samples / HOP]`.
pub fn log_mel(samples: &Tensor, filters: &Tensor) -> Tensor {
    let spectrum = stft(samples, &StftOptions::new(FRAME).hop(HOP).window(&hann_window(FRAME)));
    let power = (spectrum.real.square() + spectrum.imag.square()).narrow(-1, 0, samples.size(-1) / HOP);
    let logs = filters.precise_matmul(&power).clamp_min(lit(1e-10)).log10();
    (logs.maximum(logs.max(Keep([1, 2])) - lit(8)) + lit(4)) / lit(4)
}

/// `[bins, frequencies]`: triangles of equal area that are evenly spaced on Slaney's mel scale.
pub fn mel_filters(bins: usize) -> Tensor {
    // The scale is linear up to 1 kHz, which is 15 mels, and above that has 27 mels for each factor of 6.4.
    let hertz =
        |mel: f64| if mel < 15.0 { 1000.0 * mel / 15.0 } else { 1000.0 * 6.4f64.powf((mel - 15.0) / 27.0) };
    let highest_mel = 15.0 + 27.0 * (f64::from(RATE) / 2000.0).log(6.4);
    let filter = |bin: usize| {
        let [low, peak, high] =
            [0, 1, 2].map(|step| hertz(highest_mel * (bin + step) as f64 / (bins + 1) as f64));
        let weight = |frequency: f64| {
            let height = ((frequency - low) / (peak - low)).min((high - frequency) / (high - peak));
            (2.0 * height.max(0.0) / (high - low)) as f32
        };
        Vec::from_iter((0..=FRAME / 2).map(|number| weight(number as f64 * f64::from(RATE) / FRAME as f64)))
    };
    Tensor::new(Vec::from_iter((0..bins).map(filter)))
}
