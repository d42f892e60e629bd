//! The process's one client. The crate passes XLA no options, so ours join the `XLA_FLAGS` that XLA sees, which it reads once.

use std::ffi::CStr;

use parking_lot::Mutex;
use xla::PjRtClient;

use super::array;
use super::convert::{computation, failure};
use crate::backend::cpu::{environment, tuning};
use crate::backend::loader;
use crate::hlo;
use crate::ir::{Graph, Op, Reduction};
use crate::types::{Error, Literal, Result};

const FLAGS: &str = "XLA_FLAGS";
const KEEP_NAN: &str = "--xla_cpu_enable_fast_min_max=false";
const ROUND_EVERY_OP: &str = "--xla_allow_excess_precision=false";
const DEVICE_COUNT: &str = "--xla_force_host_platform_device_count";
/// `xla::GetDebugOptionsFromFlags()`, whose library reads the flags.
const FLAG_READER: &CStr = c"_ZN3xla24GetDebugOptionsFromFlagsEv";

static CLIENT: Mutex<Option<PjRtClient>> = Mutex::new(None);

/// A client with at least this many devices.
pub fn shared(devices: usize) -> Result<PjRtClient> {
    let client = match &mut *CLIENT.lock() {
        Some(client) => client.clone(),
        unset => unset.insert(start(devices)?).clone(),
    };
    let count = client.addressable_device_count();
    if count < devices {
        return Err(Error::Config(format!(
            "{devices} CPU devices were asked for, but xla-rs has started with {count} and cannot add any. Run with \
             {FLAGS}={DEVICE_COUNT}={devices}"
        )));
    }
    Ok(client)
}

fn start(devices: usize) -> Result<PjRtClient> {
    if tuning::should_quieten_logs() {
        xla::set_min_log_level(xla::TfLogLevel::Warning);
    }
    let ours = format!("{KEEP_NAN} {ROUND_EVERY_OP} {DEVICE_COUNT}={devices}");
    loader::set_variable_for_library_of(FLAG_READER, c"XLA_FLAGS", environment::flags_after(&ours));
    let client = PjRtClient::cpu().map_err(failure(Error::Plugin))?;
    if !maximum_keeps_nan(&client)? {
        return Err(Error::Config(format!(
            "XLA has started with flags that make a maximum skip NaN. Run with {FLAGS}=\"{ours}\""
        )));
    }
    Ok(client)
}

/// Our flags come too late if the program has used the crate already, and only a result can tell.
fn maximum_keeps_nan(client: &PjRtClient) -> Result<bool> {
    let numbers = Literal::from_slice(&[f32::NAN, 1.0, 2.0, 3.0], &[4]);
    let mut graph = Graph::default();
    let input = graph.push_input(numbers.ty().clone());
    let maximum = graph.push(Op::Reduce(Reduction::Max, [0].into()), &[input]);
    graph.outputs = vec![maximum];
    let program = client.compile(&computation(&hlo::lower(&graph, &[]))?).map_err(failure(Error::Plugin))?;
    let outputs =
        program.execute_b(&[array::upload(client, &numbers, None)?]).map_err(failure(Error::Plugin))?;
    Ok(array::download(&outputs[0][0], &graph[maximum].ty)?.to_vec::<f32>()?[0].is_nan())
}
