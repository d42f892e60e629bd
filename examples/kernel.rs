//! Adds an op with code of its own for the CPU and for a GPU, and checks that code against the op's body.
//!
//! The op is a leaky running sum along each row, `y[t] = decay * y[t - 1] + x[t]`, as in a discounted return or a linear recurrence.

use anyhow::{Result, ensure};
use markstep::kernel::{ArrayType, Input, Kernel, Output, Ptx};
use markstep::prelude::*;
use markstep::{Config, Runtime, vmap};

const THREADS_PER_BLOCK: usize = 128;

/// It takes `x`, and then one number, the decay.
pub static LEAKY_SUM: Kernel = Kernel::with_body("leaky_sum", |x| vec![body(&x[0], &x[1])])
    .rows(1, 1)
    .only_if(|x| x.iter().all(|operand| operand.dtype == DType::F32))
    .cpu(on_cpu)
    .ptx(on_gpu)
    .gradient(gradient);

fn body(x: &Tensor, decay: &Tensor) -> Tensor {
    let columns = x.movedim(-1, 0);
    let (_, sums) = markstep::scan(&columns.i(0).zeros_like(), &columns, |sum, x| {
        let sum = sum * decay + x;
        (sum.clone(), sum)
    });
    sums.movedim(0, -1)
}

fn on_cpu(inputs: &[Input], outputs: &mut [Output]) -> Result<(), String> {
    let len = *inputs[0].shape().last().ok_or("it needs an axis")?;
    let decay = inputs[1].as_slice::<f32>()[0];
    let rows = inputs[0].as_slice::<f32>().chunks(len);
    for (row, sums) in rows.zip(outputs[0].as_mut_slice::<f32>().chunks_mut(len)) {
        let mut sum = 0.0;
        for (x, y) in row.iter().zip(sums) {
            sum = sum * decay + x;
            *y = sum;
        }
    }
    Ok(())
}

/// One thread for each row.
fn on_gpu(inputs: &[ArrayType], _: &[ArrayType]) -> Ptx {
    let len = inputs[0].shape[inputs[0].shape.len() - 1];
    let rows = inputs[0].numel() / len;
    let row_bytes = len * size_of::<f32>();
    let source = format!(
        ".version 7.0
        .target sm_70
        .address_size 64
        .visible .entry leaky_sum(.param .u64 x, .param .u64 decay, .param .u64 y) {{
            .reg .pred %done;
            .reg .u32 %block, %thread, %row;
            .reg .u64 %x, %y, %end, %address;
            .reg .f32 %decay, %sum, %term;
            mov.u32 %block, %ctaid.x;
            mov.u32 %thread, %tid.x;
            mad.lo.u32 %row, %block, {THREADS_PER_BLOCK}, %thread;
            setp.ge.u32 %done, %row, {rows};
            @%done ret;
            ld.param.u64 %address, [decay];
            ld.f32 %decay, [%address];
            ld.param.u64 %x, [x];
            ld.param.u64 %y, [y];
            mad.wide.u32 %x, %row, {row_bytes}, %x;
            mad.wide.u32 %y, %row, {row_bytes}, %y;
            add.u64 %end, %x, {row_bytes};
            mov.f32 %sum, 0.0;
        next:
            ld.f32 %term, [%x];
            fma.rn.f32 %sum, %sum, %decay, %term;
            st.f32 [%y], %sum;
            add.u64 %x, %x, 4;
            add.u64 %y, %y, 4;
            setp.eq.u64 %done, %x, %end;
            @!%done bra next;
            ret;
        }}"
    );
    Ptx {
        source,
        entry: "leaky_sum".into(),
        grid: [rows.div_ceil(THREADS_PER_BLOCK) as u32, 1, 1],
        block: [THREADS_PER_BLOCK as u32, 1, 1],
        shared_bytes: 0,
    }
}

/// The gradient of `x` is the same sum from the other end, so the backward pass runs on the kernel too.
fn gradient(gradients: &[Tensor], sums: &[Tensor], x: &[Tensor]) -> Vec<Tensor> {
    let of_x = leaky_sum(&gradients[0].flip(-1), &x[1]).flip(-1);
    let earlier = of_x.size(-1) - 1;
    let of_decay = (of_x.narrow(-1, 1, earlier) * sums[0].narrow(-1, 0, earlier)).sum(..);
    vec![of_x, of_decay]
}

#[track_caller]
pub fn leaky_sum(x: &Tensor, decay: &Tensor) -> Tensor {
    LEAKY_SUM.call(&[x, decay]).remove(0)
}

/// The op's values under `vmap`, and its gradients.
fn outcomes(op: fn(&Tensor, &Tensor) -> Tensor) -> Result<Vec<f32>> {
    markstep::seed(0);
    let mut operands = (Tensor::randn([3, 50, 40]), Tensor::new(0.9f32));
    let sums = vmap(&operands.0, |rows| op(rows, &operands.1));
    let (_, grads) = value_and_grad(&mut operands, |(x, decay)| op(x, decay).square().mean(..));
    let mut all = sums.to_vec()?;
    for (_, gradient) in grads.iter() {
        all.extend(gradient.to_vec::<f32>()?);
    }
    Ok(all)
}

pub fn main() -> Result<()> {
    let runtime = Runtime::new(Config::from_env()?)?;
    let of_kernel = runtime.enter(|| outcomes(leaky_sum))?;
    let of_body = runtime.enter(|| outcomes(body))?;
    let errors = of_kernel.iter().zip(&of_body).map(|(own, right)| (own - right).abs() / (1.0 + right.abs()));
    let worst = errors.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    println!("over {} values and gradients, the kernel is within {worst:.1e} of its body", of_body.len());
    ensure!(worst < 1e-4, "the kernel is wrong");
    Ok(())
}
