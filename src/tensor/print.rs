//! Printing and asserting on values that have yet to be computed.

use std::fmt::Display;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;

use super::display::{self, Values};
use super::effect::{Effect, Effects, Message, Repetition};
use super::{Tensor, require, without_autocast};
use crate::trace::{self, context};
use crate::types::{DType, Error, Literal, Number, Result, position_at};

impl Tensor {
    /// Prints `label` and the values on stdout, once they have been computed. Unlike `println!`, it neither cuts the step nor waits
    /// for it, and it works inside [`scan`](crate::scan), [`while_loop`](crate::while_loop), [`cond`](crate::cond) and [`vmap`](crate::vmap).
    ///
    /// ```
    /// # use markstep::prelude::*;
    /// let (total, _) = markstep::scan(&Tensor::new(0), &Tensor::new([1, 2, 3]), |sum, x| {
    ///     sum.print("sum"); // [src/main.rs:2:9] iteration 2: sum = 3
    ///     (sum + x, ())
    /// });
    /// assert_eq!(total.item::<i32>()?, 6);
    /// # Ok::<(), markstep::Error>(())
    /// ```
    ///
    /// Lines come in the order of the code, when this thread next waits for their step: at a read, at the `mark_step` after the one that
    /// queued them, or as the thread ends.
    #[track_caller]
    pub fn print(&self, label: impl Display) {
        let _site = trace::attribute_to_caller();
        let _own_dtypes = without_autocast();
        self.message(label.to_string(), false, display::shown_part(&self.detach().storable())).emit();
    }

    /// Requires every element to be true, without cutting the step or waiting for it. It works wherever [`print`](Tensor::print) does.
    /// If one is false, the read or the `mark_step` that would have printed it gives an [`Error::Data`] instead.
    ///
    /// ```
    /// # use markstep::prelude::*;
    /// let x = Tensor::new([1f32, -2.0]);
    /// x.gt(0).assert("x must be positive");
    /// let error = x.log().to_vec::<f32>().unwrap_err();
    /// assert!(error.to_string().ends_with("element [1]: x must be positive"));
    /// ```
    ///
    /// # Panics
    /// Unless the tensor is `bool`.
    #[track_caller]
    pub fn assert(&self, message: impl Display) {
        require!(self.dtype() == DType::Bool, [self], "assert: needs bools");
        let _site = trace::attribute_to_caller();
        if self.numel() > 0 {
            let first_false = self.reshape(-1).cast(DType::U8).argmin(0);
            self.message(message.to_string(), true, first_false).only_if(|| !self.all(..)).emit();
        }
    }

    #[track_caller]
    fn message(&self, text: String, is_assertion: bool, shown: Tensor) -> Effects {
        let message = Message { site: Location::caller(), text, is_assertion, shape: self.shape().into() };
        Effects(vec![Effect::Message { message: Rc::new(message), shown }])
    }
}

impl Effect {
    /// It becomes part of the body that is being recorded, or else of the step.
    pub fn emit(self) {
        let mut effect = Some(self);
        context::with(|context| {
            if let Some(frame) = &mut context.recorder.frame {
                let effects = frame.effects.get_or_insert_with(|| Box::new(Effects::default()));
                effects.downcast_mut::<Effects>().expect("only this puts them there").0.extend(effect.take());
            }
        });
        let mut effects = Effects(Vec::from_iter(effect));
        for (receiver, tensor) in effects.take_handovers() {
            receiver(tensor);
        }
        if !effects.is_empty() {
            effects.deliver_later();
        }
    }
}

impl Effects {
    pub fn emit(self) {
        self.0.into_iter().for_each(Effect::emit);
    }

    /// As the effects of `length` runs of a body, whose tensors have been stacked.
    pub fn emit_repeated(self, repetition: Repetition, length: usize) {
        if !self.is_empty() {
            Effect::Repeated { repetition, length, effects: self }.emit();
        }
    }

    /// They are all messages.
    fn deliver_later(self) {
        // The reports of a dry run are zeros, whatever has been asserted.
        if trace::is_dry_run() {
            return;
        }
        let arrays = self.tensors().iter().map(|tensor| tensor.handle().clone()).collect();
        let recipient = move |values: Result<Vec<Arc<Literal>>>| match values {
            Ok(values) => {
                let mut reader = Reader { place: Vec::new(), failure: None };
                reader.read(&self, &values, 0);
                reader.failure.map_or(Ok(()), Err)
            }
            // The step reports its own failure.
            Err(error) => {
                self.print_failure(&error);
                Ok(())
            }
        };
        trace::deliver_later(arrays, Box::new(recipient));
    }

    fn print_failure(&self, error: &Error) {
        for effect in &self.0 {
            match effect {
                Effect::Message { message, .. } if !message.is_assertion => {
                    println!("[{}] {} = <{error}>", message.site, message.text);
                }
                Effect::Conditional { effects, .. }
                | Effect::Repeated { effects, .. }
                | Effect::Logged { effects, .. } => effects.print_failure(error),
                Effect::Message { .. } | Effect::Handover(..) => {}
            }
        }
    }
}

/// Goes through messages in the order in which plain loops would have given them.
struct Reader {
    /// The iterations and rows that it is in, outermost first.
    place: Vec<String>,
    failure: Option<Error>,
}

impl Reader {
    /// `values` are those of the effects' tensors. `row` counts along all the axes that the transforms round them have added.
    fn read(&mut self, effects: &Effects, mut values: &[Arc<Literal>], row: usize) {
        for effect in &effects.0 {
            let own;
            (own, values) = values.split_at(effect.tensor_count());
            match effect {
                Effect::Message { message, .. } => self.show(message, &own[0], row),
                Effect::Conditional { effects, .. } if own[0].number(row).as_int() != 0 => {
                    self.read(effects, &own[1..], row)
                }
                Effect::Conditional { .. } | Effect::Handover(..) => {}
                &Effect::Repeated { repetition, length, ref effects } => {
                    for turn in 0..length {
                        let index =
                            if repetition == Repetition::ReverseScan { length - 1 - turn } else { turn };
                        let noun = if repetition == Repetition::Batch { "row" } else { "iteration" };
                        self.read_within(format!("{noun} {index}"), effects, own, row * length + index);
                    }
                }
                Effect::Logged { effects, .. } => self.read_log(effects, own, row),
            }
        }
    }

    fn read_log(&mut self, effects: &Effects, values: &[Arc<Literal>], row: usize) {
        let [count, iterations, values @ ..] = values else { unreachable!("a log has both") };
        let count = count.number(row).as_int() as usize;
        let rows = *iterations.ty().shape.last().expect("it has a row for each entry");
        // One more row takes what is not to be kept.
        let kept = count.min(rows - 1);
        for entry in 0..kept {
            if entry + 1 == kept && kept < count {
                println!("({} iterations of a while_loop are left out)", count - kept);
            }
            let row = row * rows + entry;
            self.read_within(format!("iteration {}", iterations.number(row).as_int()), effects, values, row);
        }
    }

    fn read_within(&mut self, place: String, effects: &Effects, values: &[Arc<Literal>], row: usize) {
        self.place.push(place);
        self.read(effects, values, row);
        self.place.pop();
    }

    fn show(&mut self, Message { site, text, is_assertion, shape }: &Message, shown: &Literal, row: usize) {
        let mut place = self.place.clone();
        if *is_assertion {
            if !shape.is_empty() {
                place.push(format!("element {:?}", position_at(shape, shown.number(row).as_int() as usize)));
            }
            let place = String::from_iter(place.iter().map(|part| format!(", {part}")));
            self.failure.get_or_insert_with(|| Error::Data(format!("assert at {site}{place}: {text}")));
            return;
        }
        let count = display::shown_count(shape);
        let numbers = Vec::<Number>::from_iter((row * count..(row + 1) * count).map(|at| shown.number(at)));
        let values = Values { shape, dtype: shown.ty().dtype, shown: &numbers };
        let place = if place.is_empty() { String::new() } else { place.join(", ") + ": " };
        let gap = if shape.len() > 1 { "\n" } else { " " };
        println!("[{site}] {place}{text} ={gap}{values}");
    }
}
