//! Chooses each token once, by a draw or as the likeliest.

use super::Generation;
use super::penalties::Penalties;
use super::session::{Listener, Session};
use crate::tensor::Tensor;
use crate::trace::mark_step;
use crate::types::Result;

/// Up to `count` tokens for each prompt.
pub fn sample(
    session: &mut Session,
    prompts: &[Vec<u32>],
    count: usize,
    options: &Generation,
    listener: Listener,
) -> Result<Vec<Vec<u32>>> {
    let logits = session.start(prompts, count)?;
    let mut penalties = Penalties::new(options, session.decoder.vocabulary(), prompts, session.capacity);
    let mut choose = |logits: Tensor| {
        let scores = penalties.apply(&logits);
        // A NaN would otherwise pass for the likeliest token.
        let tokens = options.sampler.sample(&scores.below_finite_peak("generate"));
        penalties.push(&tokens);
        tokens
    };
    let mut chosen = choose(logits);
    mark_step()?;

    let mut answers = vec![Vec::new(); prompts.len()];
    let mut open = Vec::from_iter(0..prompts.len());
    for left in (0..count).rev() {
        // The next step is recorded and queued while this token's still runs.
        let next = (left > 0).then(|| choose(session.next(&chosen)));
        mark_step()?;
        let tokens = chosen.to_vec::<i64>()?;
        if next.is_some() && prompts.len() == 1 {
            session.known.push(tokens[0] as u32);
        }
        let mut still_open = Vec::new();
        for row in open {
            let token = tokens[row] as u32;
            if !options.stop_tokens.contains(&token) {
                answers[row].push(token);
                if listener(row, token)? {
                    still_open.push(row);
                }
            }
        }
        open = still_open;
        match next {
            Some(next) if !open.is_empty() => chosen = next,
            _ => break,
        }
    }
    Ok(answers)
}
