//! A step's inputs and outputs, between the form that tensors have and the one that its plan wants: stacked, or padded.

use super::buffer::{Buffer, Cropped, Slots};
use super::programs::is_refusal;
use super::stacks::Row;
use super::unstack::view_of;
use super::{Inputs, Plan, Rows, Runtime, stacks, view};
use crate::passes::segment::{Padding, Stack};
use crate::types::{Literal, Result, Type};

impl Runtime {
    /// The slots at the start of a run. `moved` is as for [`Execution::new`](super::Execution::new).
    pub(super) fn arrange(
        &self,
        Inputs { plan, count, slots: Slots(mut slots), .. }: Inputs,
        moved: &mut dyn FnMut(usize, Buffer),
    ) -> Result<Slots> {
        let cut = &plan.cut;
        self.give_up_sparse_stacks();
        for Stack { slot, ty, rows: numbers } in &cut.stacked_inputs {
            if slots[*slot].is_some() {
                continue;
            }
            let rows = Vec::from_iter(numbers.iter().flatten().filter_map(|&row| slots[row].take()));
            slots[*slot] = self.on_each_device(&rows, ty, |rows, _| stacks::whole_of(rows).ok_or(())).ok();
            if slots[*slot].is_some() {
                continue;
            }
            let padding = cut.padded_inputs.iter().find(|it| it.slot == *slot);
            let whole = self.on_each_device(&rows, ty, |rows, ty| {
                let padded = padding.map_or(ty, |it| &it.padded);
                self.stacked(rows, ty, padded).map(|whole| self.cropped(whole, padded, ty))
            })?;
            slots[*slot] = Some(whole.clone());
            for (&number, row) in numbers.iter().flatten().zip(self.rows_of(whole, ty)) {
                moved(number, row);
            }
        }
        let mut paddings = cut.padded_inputs.iter().peekable();
        for (number, slot) in slots[..count + cut.stacked_inputs.len()].iter_mut().enumerate() {
            let padding = paddings.next_if(|it| it.slot == number);
            let Some(input) = slot.take_if(|input| padding.is_some() || !input.is_output()) else { continue };
            *slot = Some(match (padding, Cropped::of(&input)) {
                (Some(padding), Some(cropped)) if cropped.padded == padding.padded => cropped.whole.clone(),
                (Some(Padding { exact, padded, .. }), _) => {
                    let whole = self.resized(&input, exact, padded)?;
                    // A dry run may have staged zeros, which must not replace the true values.
                    if view::is_staged(&input) && !self.is_dry_run() {
                        moved(number, self.cropped(whole.clone(), padded, exact));
                    }
                    whole
                }
                (None, Some(_)) if number < count => {
                    let exact = self.plain(input)?;
                    self.confirm(&exact)?;
                    moved(number, exact.clone());
                    exact
                }
                (None, _) => self.plain(input)?,
            });
        }
        Ok(Slots(slots))
    }

    /// The same array, in a form that the backend takes.
    pub(super) fn plain(&self, buffer: Buffer) -> Result<Buffer> {
        if let Some(sharding) = buffer.sharding().filter(|_| !buffer.shards().iter().all(is_plain)) {
            let shards = buffer.shards().iter().map(|shard| self.plain(shard.clone()));
            return Ok(self.joined(sharding, shards.collect::<Result<_>>()?));
        }
        let buffer = self.unstacked(buffer)?;
        match Cropped::of(&buffer) {
            Some(Cropped { exact, .. }) => self.resized(&buffer, exact, exact),
            None => Ok(buffer),
        }
    }

    /// A copy of a `ty`, in the corner of a `wanted`.
    fn resized(&self, buffer: &Buffer, ty: &Type, wanted: &Type) -> Result<Buffer> {
        if !self.is_near(buffer) {
            match self.resize_on_device(view_of(buffer, ty), wanted) {
                // Compiling ahead cannot meet each exact size, and the host needs no program.
                Err(error) if is_refusal(&error) => {}
                resized => return resized,
            }
        }
        match Cropped::of(buffer) {
            Some(Cropped { whole, padded, .. }) => {
                self.upload_resized(&whole.storage().host_bytes(padded)?, padded, wanted, buffer.device())
            }
            None => self.upload_resized(&buffer.storage().host_bytes(ty)?, ty, wanted, buffer.device()),
        }
    }

    /// Copies the rows of a `ty` into the corner of a `padded`. Those that the host has go up together.
    pub(super) fn stacked(&self, rows: &[Buffer], ty: &Type, padded: &Type) -> Result<Buffer> {
        let device = rows[0].device();
        let row_type = ty.row();
        let mut near = None;
        let mut far = Vec::new();
        for (place, row) in rows.iter().enumerate() {
            if !self.is_near(row) {
                far.push((place, view_of(row, &row_type)));
                continue;
            }
            let whole = match &mut near {
                Some(whole) => whole,
                None => near.insert(Literal::zeros(ty.clone())?),
            };
            let bytes = row.storage().host_bytes(&row_type)?;
            whole.bytes_mut()[place * bytes.len()..][..bytes.len()].copy_from_slice(&bytes);
        }
        let upload = |whole: Literal| match padded == ty {
            true => self.upload(&whole, device),
            false => self.upload_resized(whole.bytes(), ty, padded, device),
        };
        match near.map(upload).transpose()? {
            Some(whole) if far.is_empty() => Ok(whole),
            base => {
                let whole = self.stack_on_device(base, far, padded, device)?;
                self.confirm(&whole)?;
                Ok(whole)
            }
        }
    }

    /// At the end of a run, fills the slots of the outputs that are padded or are sharded rows, and gives the other rows.
    pub(super) fn hand_out(&self, plan: &Plan, slots: &mut Slots) -> Rows {
        let whole = |slots: &Slots, slot| slots.get(slot).expect("the plan has ended").clone();
        for (source, Padding { slot, exact, padded }) in &plan.cut.padded_outputs {
            slots.0[*slot] = Some(self.cropped(whole(slots, *source), padded, exact));
        }
        if plan.mesh.is_some() {
            for Stack { slot, ty, rows } in &plan.cut.stacked_outputs {
                for (&slot, row) in rows.iter().zip(self.rows_of(whole(slots, *slot), ty)) {
                    if let Some(slot) = slot {
                        slots.0[slot] = Some(row);
                    }
                }
            }
            return Rows::default();
        }
        let stacks = plan.cut.stacked_outputs.iter().zip(&plan.output_rows.holders);
        let stack = |(Stack { slot, ty, .. }, holders): (&Stack, &Vec<u32>)| {
            self.0.stacks.stack(whole(slots, *slot), ty, holders.clone())
        };
        Rows(stacks.map(stack).collect())
    }
}

fn is_plain(buffer: &Buffer) -> bool {
    Row::of(buffer).is_none() && Cropped::of(buffer).is_none()
}
