//! Searches for the likeliest answers, by the rules of `transformers`. The device ranks the candidates, and the host keeps the books.

use super::penalties::Penalties;
use super::{Generation, Session};
use crate::tensor::{Order, Tensor};
use crate::trace::mark_step;
use crate::types::Result;

#[derive(Clone)]
struct Beam {
    tokens: Vec<u32>,
    /// Its log-probability. Once it has ended, that is divided by the penalty for its length.
    score: f32,
    /// The beam of the step before that it goes on from.
    parent: usize,
}

/// That of one prompt.
#[derive(Clone)]
struct Search {
    /// Always one for each beam, in order of score.
    running: Vec<Beam>,
    /// The best so far, in order of score.
    ended: Vec<Beam>,
    is_over: bool,
}

impl Search {
    fn new(beams: usize) -> Search {
        // They would all be alike, so only the first counts.
        let beam = |number| Beam {
            tokens: Vec::new(),
            score: if number == 0 { 0.0 } else { f32::NEG_INFINITY },
            parent: 0,
        };
        Search { running: (0..beams).map(beam).collect(), ended: Vec::new(), is_over: false }
    }

    /// `candidates` are each a score, a beam and its next token, in order of score.
    fn advance(
        &mut self,
        candidates: impl Iterator<Item = (f32, usize, u32)>,
        is_last: bool,
        options: &Generation,
    ) {
        let penalty = ((self.running[0].tokens.len() + 1) as f32).powf(options.length_penalty as f32);
        let mut running = Vec::new();
        for (rank, (score, parent, token)) in candidates.enumerate() {
            let is_stop = options.stop_tokens.contains(&token);
            let mut tokens = self.running[parent].tokens.clone();
            tokens.extend((!is_stop).then_some(token));
            if !is_stop && !is_last {
                running.push(Beam { tokens, score, parent });
            } else if rank < options.beams && !self.is_over {
                self.ended.push(Beam { tokens, score: score / penalty, parent });
            }
        }
        self.ended.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.ended.truncate(options.beams);
        let Some(best) = running.first().cloned() else {
            self.is_over = true;
            return;
        };
        let worst = self.ended.get(options.beams - 1);
        self.is_over |= worst.is_some_and(|worst| options.stops_early || best.score / penalty <= worst.score);
        running.resize(options.beams, Beam { score: f32::NEG_INFINITY, ..best });
        self.running = running;
    }
}

/// The best answer to each prompt, of up to `count` tokens.
pub fn search(
    session: &mut Session,
    prompts: &[Vec<u32>],
    count: usize,
    options: &Generation,
) -> Result<Vec<Vec<u32>>> {
    let beams = options.beams;
    let vocabulary = session.decoder.vocabulary();
    // So many that a whole set of beams is left, however many of them stop.
    let kept = ((1 + options.stop_tokens.len().max(1)) * beams).min(beams * vocabulary);

    let copies = Tensor::new(Vec::from_iter((0..prompts.len() * beams).map(|row| (row / beams) as i64)));
    let mut logits = session.start(prompts, count)?.index_select(0, &copies);
    let mut penalties = Penalties::new(options, vocabulary, prompts, session.capacity);
    session.select_rows(&copies);
    penalties.select_rows(&copies);

    let mut searches = vec![Search::new(beams); prompts.len()];
    for left in (0..count).rev() {
        let so_far =
            Tensor::new(Vec::from_iter(searches.iter().flat_map(|it| &it.running).map(|beam| [beam.score])));
        let totals = penalties.apply(&logits.below_finite_peak("generate").log_softmax(-1)) + so_far;
        let (scores, places) =
            totals.reshape([prompts.len(), beams * vocabulary]).topk(kept, -1, Order::Descending);
        drop((logits, totals));
        mark_step()?;
        let scores = scores.to_vec::<f32>()?;
        let places = places.to_vec::<i64>()?;
        for (search, (scores, places)) in
            searches.iter_mut().zip(scores.chunks(kept).zip(places.chunks(kept)))
        {
            let candidate = |(&score, &place): (&f32, &i64)| {
                (score, place as usize / vocabulary, (place as usize % vocabulary) as u32)
            };
            search.advance(scores.iter().zip(places).map(candidate), left == 0, options);
        }
        if searches.iter().all(|search| search.is_over) {
            break;
        }

        let mut parents = Vec::new();
        let mut tokens = Vec::new();
        for (row, beam) in searches.iter().flat_map(|search| &search.running).enumerate() {
            parents.push((row - row % beams + beam.parent) as i64);
            tokens.push(beam.tokens.last().map_or(0, |&token| i64::from(token)));
        }
        let parents = Tensor::new(parents);
        let tokens = Tensor::new(tokens);
        session.select_rows(&parents);
        penalties.select_rows(&parents);
        penalties.push(&tokens);
        logits = session.next(&tokens);
    }
    Ok(searches.into_iter().map(|mut search| search.ended.swap_remove(0).tokens).collect())
}
