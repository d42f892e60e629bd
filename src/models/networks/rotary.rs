//! The frequencies of a model's rotary embedding.

use std::f64::consts::TAU;

use crate::models::documents::Config;
use crate::models::refuse;
use crate::types::{Error, Result};

/// One for each pair of a head. A model whose context was stretched after its first training has some of them slowed.
pub fn frequencies(config: &Config, head_width: usize) -> Result<Vec<f32>> {
    let scaling = if config["rope_parameters"].is_object() {
        &config["rope_parameters"]
    } else {
        &config["rope_scaling"]
    };
    let number = |key: &str| {
        scaling[key].as_f64().ok_or_else(|| Error::Model(format!("its rotary scaling has no {key}")))
    };
    let base = scaling["rope_theta"].as_f64().unwrap_or(config.number("rope_theta", 1e4));
    if scaling["partial_rotary_factor"].as_f64().unwrap_or(config.number("partial_rotary_factor", 1.0)) != 1.0
    {
        return refuse("it has a partial_rotary_factor, which is not supported");
    }
    let frequency = |pair: usize| {
        let plain = base.powf(-2.0 * pair as f64 / head_width as f64);
        match scaling["rope_type"].as_str().or(scaling["type"].as_str()) {
            None | Some("default") => Ok(plain),
            Some("linear") => Ok(plain / number("factor")?),
            Some("llama3") => {
                let low = number("low_freq_factor")?;
                let high = number("high_freq_factor")?;
                let turns = plain * number("original_max_position_embeddings")? / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                Ok(plain * (kept + (1.0 - kept) / number("factor")?))
            }
            Some(other) => refuse(format!("its rotary scaling {other:?} is not supported")),
        }
    };
    (0..head_width / 2).map(|pair| Ok(frequency(pair)? as f32)).collect()
}
