//! Kernels that are defined in one place, with their body, their gradient and their code for each device.

use std::hash::{Hash, Hasher};

use super::{Tensor, Traced, keys, require};
use crate::ir::Attributes;
use crate::target::kernel::CUSTOM;
use crate::target::kernel::arguments::ArrayType;
use crate::target::kernel::custom::{self, Code, CpuCode, MISSING_GRADIENT, PtxCode};
use crate::trace::context;
use crate::transform::without_checks;
use crate::types::Type;

/// From the gradients of a kernel's results, those results and its operands, to a gradient for each of its first operands.
type Rule = fn(&[Tensor], &[Tensor], &[Tensor]) -> Vec<Tensor>;

/// An op with code of your own for the CPU or for an NVIDIA GPU. It runs inside a compiled step.
///
/// ```
/// use markstep::kernel::{Input, Kernel, Output};
/// use markstep::prelude::*;
///
/// fn cube(x: &[Input], y: &mut [Output]) -> Result<(), String> {
///     for (x, y) in x[0].as_slice::<f32>().iter().zip(y[0].as_mut_slice::<f32>()) {
///         *y = x * x * x;
///     }
///     Ok(())
/// }
///
/// static CUBE: Kernel = Kernel::with_body("cube", |x| vec![x[0].pow(3)]).rows(1, 0).cpu(cube);
///
/// let slope = grad(&Tensor::new(2f32), |x| CUBE.call(&[x]).remove(0));
/// assert_eq!(slope.item::<f32>()?, 12.0);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// It must give the same for the same operands, since a call may be dropped, merged or repeated. Its functions run once for each set of
/// types, or on any thread, so pass a setting as an operand.
#[derive(Debug)]
pub struct Kernel {
    code: Code,
    definition: Definition,
    gradient: Option<Rule>,
    rows: Option<[usize; 2]>,
}

#[derive(Debug)]
enum Definition {
    Body(fn(&[Tensor]) -> Vec<Tensor>),
    Types(fn(&[ArrayType]) -> Vec<ArrayType>),
}

/// A kernel is known by where it is.
#[derive(Clone, Copy)]
struct Address(&'static Kernel);

impl Hash for Address {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::ptr::hash(self.0, hasher);
    }
}

impl Kernel {
    /// `body` says in tensor code what it computes. That gives its gradient, and runs wherever it has no code of its own.
    pub const fn with_body(name: &'static str, body: fn(&[Tensor]) -> Vec<Tensor>) -> Kernel {
        Kernel::new(name, Definition::Body(body))
    }

    /// One with no body. `results` gives the types of its results, from those of its operands.
    pub const fn with_types(name: &'static str, results: fn(&[ArrayType]) -> Vec<ArrayType>) -> Kernel {
        Kernel::new(name, Definition::Types(results))
    }

    const fn new(name: &'static str, definition: Definition) -> Kernel {
        Kernel {
            code: Code { name, accepts: |_| true, cpu: None, ptx: None },
            definition,
            gradient: None,
            rows: None,
        }
    }

    /// Its code for the CPU: a `fn(&[Input], &mut [Output]) -> Result<(), String>`. An error or a panic fails the step, with an [`Error::Run`](crate::Error::Run).
    pub const fn cpu(mut self, code: CpuCode) -> Kernel {
        self.code.cpu = Some(code);
        self
    }

    /// Its code for an NVIDIA GPU: a `fn(&[ArrayType], &[ArrayType]) -> Ptx`, given the types of its operands and of its results.
    pub const fn ptx(mut self, code: PtxCode) -> Kernel {
        self.code.ptx = Some(code);
        self
    }

    /// Its code takes only operands of the types that `accepts` does, and the body takes the rest.
    pub const fn only_if(mut self, accepts: fn(&[ArrayType]) -> bool) -> Kernel {
        self.code.accepts = accepts;
        self
    }

    /// Its gradient, in place of the body's. `rule` is given the gradients of the results, the results and the operands. It returns
    /// the gradients of as many of the first operands as have one, and may call kernels, this one too.
    pub const fn gradient(mut self, rule: Rule) -> Kernel {
        self.gradient = Some(rule);
        self
    }

    /// Says that its first `operands` are rows of `axes` axes each, after any number of leading axes that the results have too, and that
    /// no row affects another. One call then serves a whole [`vmap`](crate::vmap), and a padded step may add rows of zeros.
    pub const fn rows(mut self, operands: usize, axes: usize) -> Kernel {
        self.rows = Some([operands, axes]);
        self
    }

    /// Its results.
    ///
    /// # Panics
    /// If there is no operand or no result, if its name is not a word, if the operands do not have the [rows](Kernel::rows) that it says, or
    /// if its body makes a tensor from data.
    #[track_caller]
    pub fn call(&'static self, operands: &[&Tensor]) -> Vec<Tensor> {
        let name = self.code.name;
        let is_word = !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || it == '_');
        assert!(is_word, "Kernel: a name has only letters, digits and `_`, unlike {name:?}");
        assert!(!operands.is_empty(), "{name}: a kernel needs an operand");
        if let Some([count, axes]) = self.rows {
            assert!(
                count <= operands.len(),
                "{name}: needs {count} operands with rows, got {}",
                operands.len()
            );
            for &operand in &operands[..count] {
                let first = operands[0];
                let leading = |x: &Tensor| x.rank().checked_sub(axes).map(|rank| x.shape()[..rank].to_vec());
                let fits = leading(operand).is_some() && leading(operand) == leading(first);
                require!(fits, [first, operand], "{name}: needs the same leading axes before rows of {axes}");
            }
        }
        // A rule may call its own kernel, and is followed only so deep.
        let depth = context::with(|context| context.recorder.rule_depth);
        Tensor::composite_of_lists(name, (Address(self), depth), operands, |(Address(kernel), depth), x| {
            let _depth = context::scoped(|context| &mut context.recorder.rule_depth, depth);
            kernel.record(x)
        })
    }

    fn record(&'static self, x: &[Tensor]) -> Vec<Tensor> {
        if self.gradient.is_none() && matches!(self.definition, Definition::Body(_)) {
            return self.claimable(x);
        }
        let results = self.claimable(&Vec::from_iter(x.iter().map(Tensor::detach)));
        let results = Vec::from_iter(results.iter().map(Tensor::detach));
        let mut ruled = results.clone();
        for number in (0..results.len()).filter(|&number| results[number].dtype().is_float()) {
            // A rule is linear in the gradients, so it can be given one at a time.
            let operands = x.to_vec();
            let mut others = results.clone();
            drop(others.remove(number));
            ruled[number] = results[number].with_rule(&Vec::from_iter(x), move |gradient, result| {
                let mut gradients = Vec::from_iter(others.iter().map(|other| other.filled(0.0)));
                let mut results = others.clone();
                gradients.insert(number, gradient.clone());
                results.insert(number, result.clone());
                self.gradients(&gradients, &results, &operands)
            });
        }
        ruled
    }

    fn gradients(&self, gradients: &[Tensor], results: &[Tensor], x: &[Tensor]) -> Vec<Option<Tensor>> {
        let name = self.code.name;
        let given = match self.gradient {
            Some(rule) => self.self_contained(|| rule(gradients, results, x)),
            // No device has code for this, so a step that needs it says so.
            None => {
                let attributes = Attributes::default()
                    .with(Attributes::CUSTOM_KERNEL, format!("{MISSING_GRADIENT}{name}"));
                opaque(attributes, gradients, x.iter().map(|operand| operand.ty().clone()).collect())
            }
        };
        for (gradient, operand) in given.iter().zip(x) {
            require!(
                gradient.ty() == operand.ty(),
                [gradient, operand],
                "{name}: a gradient must have its operand's type"
            );
        }
        (0..x.len()).map(|side| given.get(side).cloned()).collect()
    }

    /// Records a body or a rule, which can capture nothing. A loop is handed the random stream even if it draws nothing.
    fn self_contained(&self, code: impl FnOnce() -> Vec<Tensor>) -> Vec<Tensor> {
        let _fills = context::scoped(|context| &mut context.recorder.fills_are_ops, true);
        let (results, draws) = keys::drawing_from(&[keys::word(0), keys::word(0)], code);
        assert!(
            draws == 0,
            "{}: a kernel cannot draw random numbers; pass them as an operand",
            self.code.name
        );
        results
    }

    fn claimable(&'static self, x: &[Tensor]) -> Vec<Tensor> {
        let name = self.code.name;
        let mut attributes =
            Attributes::default().with(Attributes::CUSTOM_KERNEL, custom::register(&self.code));
        if let Some([count, axes]) = self.rows {
            attributes = attributes.with(Attributes::ROW_OPERANDS, count).with(Attributes::ROW_AXES, axes);
        }
        let results = match self.definition {
            Definition::Body(body) => {
                let traced = Traced::of("", &Vec::from_iter(x.iter().map(Tensor::ty)), |x| {
                    self.self_contained(|| body(x))
                });
                assert!(
                    traced.captured.is_empty(),
                    "{name}: a kernel's body can use no data but its operands"
                );
                // Lowering a check would inline the body. The kernel's own code is to refuse bad data.
                let body = without_checks(&traced.into_body());
                Tensor::claimable(CUSTOM, attributes, &Vec::from_iter(x), |x| {
                    Tensor::replay(&body, &Vec::from_iter(x))
                })
            }
            Definition::Types(results) => {
                let types = results(&Vec::from_iter(x.iter().map(|operand| ArrayType::of(operand.ty()))));
                opaque(attributes, x, types.iter().map(|ty| Type::new(ty.dtype, &ty.shape)).collect())
            }
        };
        assert!(!results.is_empty(), "{name}: a kernel needs a result");
        if let Some([count, axes]) = self.rows
            && count > 0
        {
            let first = &x[0];
            for result in &results {
                let fits = result.shape().starts_with(&first.shape()[..first.rank() - axes]);
                require!(fits, [first, result], "{name}: each result must start with the rows' leading axes");
            }
        }
        results
    }
}

fn opaque(attributes: Attributes, x: &[Tensor], types: Vec<Type>) -> Vec<Tensor> {
    let stand_ins = |_: &[Tensor]| types.into_iter().map(|ty| Tensor::constant(0.0, ty)).collect();
    Tensor::claimable(CUSTOM, attributes.with_flag(Attributes::OPAQUE, true), &Vec::from_iter(x), stand_ins)
}
