//! Devices in a grid with named axes, and the ways to spread tensors over them.

use std::sync::Arc;

use indexmap::IndexMap;

use super::spawn::checked;
use crate::module::{Module, replaced, tensors_of};
use crate::runtime::Runtime;
use crate::tensor::Tensor;
use crate::trace::{attribute_to_caller, refuse_in_a_body};
use crate::types::{Error, Result, Sharding, Type, strided_offsets};

/// Devices in a grid with named axes. A step with a tensor that is spread over them runs on them all, and markstep adds the
/// communication, so the model's code does not change. Gradients and optimizer state are spread like their parameters.
///
/// A *spec* has an entry for each of a tensor's first axes: the name of the mesh axis to split it over, several joined by `+`,
/// or `_` to leave it whole. The tensor is repeated along the mesh axes that are not named.
///
/// ```
/// use markstep::{Config, Runtime, parallel::Mesh, prelude::*};
///
/// let mut config = Config::from_env()?;
/// config.cpu_devices = 4;
/// Runtime::new(config)?.make_default();
///
/// let (mesh, mut model) = (Mesh::new([("data", 4)])?, Linear::new(16, 8));
/// mesh.fully_shard(&mut model, "data");
/// let x = Tensor::randn([32, 16]).shard(&mesh, &["data"]);
/// let (_, gradients) = value_and_grad(&mut model, |model| model.forward(&x).square().mean(..));
/// AdamW::new(1e-2).step(&mut model, gradients);
/// mark_step()?;
/// assert_eq!(model.weight.shard_shape(), [8, 4]);
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mesh {
    /// The size of each axis, by its name.
    axes: IndexMap<String, usize>,
    /// In row-major order.
    devices: Vec<usize>,
}

/// For each axis of a tensor, the mesh axes that it is split over, the slowest first.
type Split = Vec<Vec<usize>>;

impl Mesh {
    /// On the first devices. The last axis runs over neighbouring ones, so give it the most communication.
    ///
    /// # Errors
    /// As for [`on`](Mesh::on).
    pub fn new<'a>(axes: impl IntoIterator<Item = (&'a str, usize)>) -> Result<Mesh> {
        let axes = Vec::from_iter(axes);
        Mesh::on(0..axes.iter().fold(1, |count, &(_, size)| size.saturating_mul(count)), axes)
    }

    /// On `devices`, in row-major order.
    ///
    /// # Errors
    /// If a device does not exist or is listed twice, the sizes do not multiply to their number, or a name is repeated, empty,
    /// `_`, or has a `+`.
    pub fn on<'a>(
        devices: impl IntoIterator<Item = usize>,
        axes: impl IntoIterator<Item = (&'a str, usize)>,
    ) -> Result<Mesh> {
        let mut mesh =
            Mesh { axes: IndexMap::new(), devices: checked("a mesh", &Runtime::current()?, devices)? };
        for (name, size) in axes {
            if ["", "_"].contains(&name)
                || name.contains('+')
                || mesh.axes.insert(name.into(), size).is_some()
            {
                return Err(Error::Device(format!("{name:?} cannot be the name of another axis of a mesh")));
            }
        }
        if mesh.axes.values().try_fold(1usize, |count, &size| count.checked_mul(size))
            != Some(mesh.devices.len())
        {
            let (axes, count) = (&mesh.axes, mesh.devices.len());
            return Err(Error::Device(format!("{count} devices do not fill a mesh of {axes:?}")));
        }
        Ok(mesh)
    }

    /// Spreads each of the module's tensors by `spec`.
    ///
    /// # Panics
    /// As [`Tensor::shard`] does. The module is then unchanged.
    #[track_caller]
    pub fn place(&self, module: &mut (impl Module + ?Sized), spec: &[&str]) {
        self.spread("place", module, |_, tensor| self.split(spec, tensor.ty()));
    }

    /// Puts the whole module on every device. With batches that are [sharded](Tensor::shard), that is data parallelism.
    #[track_caller]
    pub fn replicate(&self, module: &mut (impl Module + ?Sized)) {
        self.place(module, &[]);
    }

    /// Splits each tensor over the mesh's `axis`, along the longest of its own axes that divides evenly. A tensor with none stays
    /// whole. It adds to what [`place_by_name`](Mesh::place_by_name) has done. With batches that are sharded over the same axis,
    /// that is fully sharded data parallelism.
    #[track_caller]
    pub fn fully_shard(&self, module: &mut (impl Module + ?Sized), axis: &str) {
        self.spread("fully_shard", module, |_, tensor| {
            let (axis, mut split) = (self.axis(axis)?, self.split_of(tensor));
            let left = |own: usize| tensor.shape()[own] / self.parts(&split[own]);
            let dividing = (0..tensor.rank()).rev().filter(|&own| left(own).is_multiple_of(self.axes[axis]));
            if let Some(own) =
                dividing.max_by_key(|&own| left(own)).filter(|_| !split.concat().contains(&axis))
            {
                split[own].push(axis);
            }
            Ok(split)
        });
    }

    /// Spreads each tensor by the spec of the first pattern that matches its name, and replicates the others. A `*` stands for
    /// any text. This is how to get tensor parallelism: `[("*.up.*", &["model"]), ("*.down.weight", &["_", "model"])]`.
    ///
    /// # Panics
    /// As [`Tensor::shard`] does, or if a pattern matches no name. The module is then unchanged.
    #[track_caller]
    pub fn place_by_name(&self, module: &mut (impl Module + ?Sized), rules: &[(&str, &[&str])]) {
        let named = module.named_tensors();
        for (pattern, _) in rules {
            let is_used = named.iter().any(|(name, _)| matches(pattern, name));
            assert!(is_used, "place_by_name: no tensor's name matches {pattern:?}");
        }
        self.spread("place_by_name", module, |name, tensor| {
            let rule = rules.iter().find(|(pattern, _)| matches(pattern, name));
            self.split(rule.map_or(&[], |rule| rule.1), tensor.ty())
        });
    }

    #[track_caller]
    fn spread(
        &self,
        op: &str,
        module: &mut (impl Module + ?Sized),
        split: impl Fn(&str, &Tensor) -> Result<Split, String>,
    ) {
        let (_site, mut spread) = (attribute_to_caller(), Vec::new());
        for (name, tensor) in module.named_tensors() {
            match split(&name, &tensor) {
                Ok(split) => spread.push(tensor.sharded(&self.sharding(&split))),
                Err(why) => panic!("{op}: {why}, for {}", format!("{name} {}", tensor.ty()).trim_start()),
            }
        }
        replaced(module, spread);
    }

    fn axis(&self, name: &str) -> Result<usize, String> {
        self.axes.get_index_of(name).ok_or_else(|| format!("the mesh {:?} has no axis {name:?}", self.axes))
    }

    fn parts(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.axes[axis]).product()
    }

    fn stride(&self, axis: usize) -> usize {
        self.axes.values().skip(axis + 1).product()
    }

    pub(crate) fn split(&self, spec: &[&str], ty: &Type) -> Result<Split, String> {
        if spec.len() > ty.rank() {
            return Err(format!("the spec {spec:?} has more entries than there are axes"));
        }
        let mut split: Split = vec![Vec::new(); ty.rank()];
        for (own, entry) in spec.iter().enumerate().filter(|(_, entry)| **entry != "_") {
            for name in entry.split('+') {
                let axis = self.axis(name)?;
                if split.concat().contains(&axis) {
                    return Err(format!("the spec {spec:?} names {name:?} twice"));
                }
                split[own].push(axis);
            }
            let parts = self.parts(&split[own]);
            if !ty.shape[own].is_multiple_of(parts) {
                return Err(format!("axis {own} does not divide into the {parts} parts of {entry:?}"));
            }
        }
        Ok(split)
    }

    pub(crate) fn sharding(&self, split: &Split) -> Arc<Sharding> {
        let named = split.concat();
        let others = (0..self.axes.len()).filter(|axis| !named.contains(axis));
        let axes = named.iter().copied().chain(others).map(|axis| (self.axes[axis], self.stride(axis)));
        let holders = strided_offsets(0, axes).into_iter().map(|position| self.devices[position]).collect();
        Sharding::new(split.iter().map(|axes| self.parts(axes)).collect(), holders)
            .expect("the devices fill the mesh")
    }

    /// What gives the tensor's sharding, or no split at all if nothing on this mesh does.
    fn split_of(&self, tensor: &Tensor) -> Split {
        let whole: Split = vec![Vec::new(); tensor.rank()];
        let is_here = |it: &Arc<Sharding>| self.devices.iter().all(|device| it.devices().contains(device));
        let Some(sharding) = tensor.sharding().filter(is_here) else { return whole };
        // One step along a mesh axis leads to another part of the axis that is split over it.
        let step = |axis: usize, own: usize| sharding.place_of(self.devices[self.stride(axis)])[own];
        let mut split = whole.clone();
        for (own, axes) in split.iter_mut().enumerate() {
            axes.extend((0..self.axes.len()).filter(|&axis| self.axes[axis] > 1 && step(axis, own) > 0));
            axes.sort_by_key(|&axis| std::cmp::Reverse(step(axis, own)));
        }
        let named = split.concat();
        let is_spec = (0..named.len()).all(|it| !named[..it].contains(&named[it]));
        if is_spec && self.sharding(&split) == sharding { split } else { whole }
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, others)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = others.rsplit_once('*').unwrap_or(("", others));
    let inner = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}

impl Tensor {
    /// The same value, spread over a [`Mesh`] by a spec such as `["data", "_", "model"]`. On a value inside a step it is a
    /// constraint, which its gradient keeps too. A quantized tensor stays whole.
    ///
    /// # Panics
    /// If the spec is longer than the shape, names an axis that the mesh lacks or names one twice, or splits an axis unevenly.
    #[track_caller]
    pub fn shard(&self, mesh: &Mesh, spec: &[&str]) -> Tensor {
        let mut tensor = self.clone();
        mesh.spread("shard", &mut tensor, |_, tensor| mesh.split(spec, tensor.ty()));
        tensor
    }
}

/// Takes tensors off their mesh, so that the steps which use them run on one device again. It takes and gives what a
/// [collective](super::Group) does. No gradient flows through it.
///
/// # Errors
/// If the pending ones cannot be evaluated.
#[track_caller]
pub fn unshard<M: Module>(tensors: M) -> Result<M> {
    refuse_in_a_body("unshard");
    let given = tensors_of(&tensors);
    Tensor::evaluate(&given, "unshard")?;
    let whole = given.iter().map(|it| if it.sharding().is_some() { it.moved(None) } else { it.detach() });
    Ok(replaced(tensors, whole))
}
