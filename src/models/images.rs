//! Pictures, and how a model wants them scaled.

use std::path::Path;

use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult, RgbImage};
use serde_json::Value;

use super::documents::{Config, Documents, list};
use super::refuse;
use crate::tensor::Tensor;
use crate::types::{Error, Result};

const MAX_SIDE: usize = 1 << 12;
/// `transformers` crops a ResNet's input only below this size.
const UNCROPPED_SIDE: usize = 384;
/// Pillow's number for its cubic filter.
const BICUBIC: u64 = 3;

/// A picture in RGB.
#[derive(Clone, Debug)]
pub struct Image(RgbImage);

impl Image {
    /// Reads a JPEG or a PNG file, and turns it upright if it says so.
    pub fn open(path: impl AsRef<Path>) -> Result<Image> {
        let read = || {
            let mut decoder = ImageReader::open(&path)?.with_guessed_format()?.into_decoder()?;
            let orientation = decoder.orientation()?;
            let mut image = DynamicImage::from_decoder(decoder)?;
            image.apply_orientation(orientation);
            ImageResult::Ok(Image(image.into_rgb8()))
        };
        read().map_err(|cause| Error::in_file(path.as_ref(), format!("cannot read it as a picture: {cause}")))
    }

    /// From a red, a green and a blue byte for each pixel, row by row.
    #[track_caller]
    pub fn from_rgb(width: u32, height: u32, bytes: Vec<u8>) -> Image {
        let len = bytes.len();
        assert!(
            len > 0 && len as u64 == 3 * u64::from(width) * u64::from(height),
            "Image: {len} bytes are not {width} by {height} pixels"
        );
        Image(RgbImage::from_raw(width, height, bytes).expect("they fit"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Preparation {
    side: usize,
    /// The share of the shorter side that a square from the middle keeps. With none, the whole picture is squeezed to a square.
    crop: Option<f64>,
    filter: FilterType,
    /// What each channel's byte is multiplied by, and what is then added.
    scales: [[f32; 2]; 3],
}

impl Preparation {
    pub fn of(documents: &Documents, is_vit: bool) -> Result<Preparation> {
        const NAME: &str = "preprocessor_config.json";
        documents.require(NAME)?;
        let settings = documents.json(NAME)?;
        let side_at = |key: &str| {
            let size = &settings[key];
            settings.bounded(key, size.get("shortest_edge").or(size.get("height")).unwrap_or(size), MAX_SIDE)
        };
        let size = side_at("size")?;
        let (side, crop) = if is_vit && settings["do_center_crop"] == true {
            (side_at("crop_size")?, Some(side_at("crop_size")? as f64 / size as f64))
        } else {
            (size, (!is_vit && size < UNCROPPED_SIDE).then(|| settings.number("crop_pct", 0.875)))
        };
        let is_cubic = settings["resample"].as_u64().map_or(!is_vit, |filter| filter == BICUBIC);
        let unit = if settings["do_rescale"] == false {
            1.0
        } else {
            settings.number("rescale_factor", 1.0 / 255.0)
        };
        let scales = match settings["do_normalize"] {
            Value::Bool(false) => [[unit as f32, 0.0]; 3],
            _ => scales(unit, &settings["image_mean"], &settings["image_std"])?,
        };
        Ok(Preparation { side, crop, filter: filter(is_cubic), scales })
    }

    pub fn of_timm(config: &Config) -> Result<Preparation> {
        let settings = &config["pretrained_cfg"];
        Ok(Preparation {
            side: config.bounded("input_size", &settings["input_size"][1], MAX_SIDE)?,
            crop: Some(settings["crop_pct"].as_f64().unwrap_or(0.875)),
            filter: filter(settings["interpolation"] == "bicubic"),
            scales: scales(1.0 / 255.0, &settings["mean"], &settings["std"])?,
        })
    }

    /// `[images, 3, side, side]`
    pub fn apply(&self, images: &[Image]) -> Tensor {
        let mut values = Vec::new();
        for Image(image) in images {
            let square = self.resized(image);
            for (channel, [scale, shift]) in self.scales.into_iter().enumerate() {
                values.extend(square.pixels().map(|pixel| f32::from(pixel[channel]) * scale + shift));
            }
        }
        Tensor::from_slice(&values, [images.len(), 3, self.side, self.side])
    }

    fn resized(&self, image: &RgbImage) -> RgbImage {
        let side = self.side as u32;
        let Some(share) = self.crop else { return imageops::resize(image, side, side, self.filter) };
        let (width, height) = image.dimensions();
        let shorter = width.min(height);
        let kept = ((f64::from(shorter) * share).round() as u32).clamp(1, shorter);
        let middle = imageops::crop_imm(image, (width - kept) / 2, (height - kept) / 2, kept, kept);
        imageops::resize(&*middle, side, side, self.filter)
    }
}

fn filter(is_cubic: bool) -> FilterType {
    if is_cubic { FilterType::CatmullRom } else { FilterType::Triangle }
}

fn scales(unit: f64, means: &Value, deviations: &Value) -> Result<[[f32; 2]; 3]> {
    let mut scales = [[0.0; 2]; 3];
    for (channel, scale) in scales.iter_mut().enumerate() {
        let own = |numbers: &Value| list(numbers).iter().cycle().nth(channel).and_then(Value::as_f64);
        let Some((mean, deviation)) = own(means).zip(own(deviations)) else {
            return refuse("it gives no mean and deviation for its pictures");
        };
        *scale = [(unit / deviation) as f32, (-mean / deviation) as f32];
    }
    Ok(scales)
}
