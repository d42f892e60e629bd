//! Reads the text form. Values may have any name, and `//` starts a comment.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::sync::Arc;

use indexmap::IndexMap;
use parking_lot::Mutex;

use super::{
    Binary, Collective, Comparison, Conv, Dot, Exchange, Function, Graph, Id, Indexing, Kernel, Numerics, Op,
    Precision, Reduction, Scan, Settings, Unary, Window,
};
use super::{Check, Requirement};
use crate::types::{Axes, DType, MAX_RANK, Number, Sharding, Type};

type Parsed<T> = Result<T, String>;

impl FromStr for Graph {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Graph> {
        let mut parser = Parser::default();
        for (index, line) in text.lines().enumerate() {
            let code = line.split_once("//").map_or(line, |(code, _)| code).trim();
            if !code.is_empty() {
                parser.line(code).map_err(|problem| format!("line {}: {problem}", index + 1))?;
            }
        }
        if parser.returned { Ok(parser.graph) } else { Err("the graph has no `return`".into()) }
    }
}

#[derive(Default)]
struct Parser<'a> {
    graph: Graph,
    names: IndexMap<&'a str, Id>,
    returned: bool,
    functions: IndexMap<&'a str, Arc<Function>>,
    /// That of the function whose body is being read.
    header: Option<Header<'a>>,
}

struct Header<'a> {
    label: &'a str,
    name: String,
    attributes: super::Attributes,
    gradient: Option<Arc<Function>>,
}

impl<'a> Parser<'a> {
    fn line(&mut self, code: &'a str) -> Parsed<()> {
        if self.returned {
            return Err("nothing may follow `return`".into());
        }
        if let Some(outputs) = code.strip_prefix("return") {
            self.graph.outputs = self.values(outputs.split_whitespace())?;
            if self.graph.outputs.iter().any(|&id| self.graph[id].op.is_tuple()) {
                return Err("only `result` can read a tuple".into());
            }
            return self.end_graph();
        }
        if let Some(header) = code.strip_prefix("function ") {
            return self.start_function(header);
        }
        let (name, definition) = code.split_once('=').ok_or("expected `%name = op ... : type`")?;
        let (call, ty) = definition.rsplit_once(':').ok_or("expected `: type` after the op")?;
        let ty = parse_type(ty.trim())?;
        let mut words = call.split_whitespace();
        let op_name = words.next().ok_or("expected an op")?;
        let operands = self.values(words.clone().filter(|word| !word.contains('=')))?;
        let mut attributes = Attributes::of(words);
        let op = match op_name {
            "call" => self.callees(&mut attributes).map(|[function]| Op::Call(function))?,
            "scan" => {
                self.callees(&mut attributes).and_then(|[body]| Ok(Op::Scan(body, attributes.scan()?)))?
            }
            "while" => Op::While(self.callees(&mut attributes)?),
            "cond" => Op::Cond(self.callees(&mut attributes)?),
            _ => parse_op(op_name, &mut attributes, &ty)?,
        };
        attributes.finish(op_name)?;
        let id = self.graph.try_push(op, &operands)?;
        if self.graph[id].ty != ty {
            return Err(format!("the result is {}, not {ty}", self.graph[id].ty));
        }
        match self.names.insert(name.trim(), id) {
            Some(_) => Err(format!("{} is defined twice", name.trim())),
            None => Ok(()),
        }
    }

    fn start_function(&mut self, header: &'a str) -> Parsed<()> {
        if self.header.is_some() || !self.graph.is_empty() {
            return Err("a function cannot start inside a graph".into());
        }
        let (label, rest) = header.split_once(' ').ok_or("expected `function @label name=...`")?;
        let mut with = Attributes::of(rest.split_whitespace());
        let gradient = with.0.shift_remove("gradient").map(|label| self.function(label)).transpose()?;
        let name = with.one("name")?;
        let attributes =
            with.0.iter().fold(super::Attributes::default(), |all, (name, value)| all.with(name, value));
        self.header = Some(Header { label, name, attributes, gradient });
        Ok(())
    }

    fn end_graph(&mut self) -> Parsed<()> {
        self.returned = self.header.is_none();
        let Some(Header { label, name, attributes, gradient }) = self.header.take() else { return Ok(()) };
        self.names.clear();
        let function =
            Function::with_attributes(&name, attributes, std::mem::take(&mut self.graph), gradient)?;
        self.functions.insert(label, function).map_or(Ok(()), |_| Err(format!("{label} is defined twice")))
    }

    fn function(&self, label: &str) -> Parsed<Arc<Function>> {
        self.functions.get(label).cloned().ok_or_else(|| format!("{label} is not defined"))
    }

    fn callees<const N: usize>(&self, with: &mut Attributes) -> Parsed<[Arc<Function>; N]> {
        let labels: Vec<String> = with.list("function")?;
        let functions = labels.iter().map(|label| self.function(label)).collect::<Parsed<Vec<_>>>()?;
        functions.try_into().map_err(|_| format!("expected {N} values for `function`"))
    }

    fn values(&self, names: impl Iterator<Item = &'a str>) -> Parsed<Vec<Id>> {
        names
            .map(|name| self.names.get(name).copied().ok_or_else(|| format!("{name} is not defined")))
            .collect()
    }
}

struct Attributes<'a>(IndexMap<&'a str, &'a str>);

impl<'a> Attributes<'a> {
    fn of(words: impl Iterator<Item = &'a str>) -> Attributes<'a> {
        Attributes(words.filter_map(|word| word.split_once('=')).collect())
    }

    fn finish(self, owner: &str) -> Parsed<()> {
        self.0.first().map_or(Ok(()), |(unknown, _)| Err(format!("{owner} has no attribute `{unknown}`")))
    }

    fn list<T: FromStr>(&mut self, name: &str) -> Parsed<Vec<T>> {
        parse_list(self.0.shift_remove(name).unwrap_or(""))
    }

    fn one<T: FromStr>(&mut self, name: &str) -> Parsed<T> {
        let [value] = self.list(name)?.try_into().map_err(|_| format!("expected one value for `{name}`"))?;
        Ok(value)
    }

    fn optional<T: FromStr>(&mut self, name: &str) -> Parsed<Option<T>> {
        self.0.contains_key(name).then(|| self.one(name)).transpose()
    }

    fn axes(&mut self, name: &str) -> Parsed<Axes> {
        let axes: Vec<usize> = self.list(name)?;
        if axes.len() > MAX_RANK {
            return Err(format!("`{name}` lists more than {MAX_RANK} axes"));
        }
        Ok(axes.into_iter().collect())
    }

    fn indexing(&mut self) -> Parsed<Indexing> {
        Ok(Indexing { axis: self.one("axis")?, batch: self.one("batch")? })
    }

    fn numerics(&mut self) -> Parsed<Numerics> {
        let result = self.0.shift_remove("result").map(parse_dtype).transpose()?;
        let precision = match self.0.shift_remove("precision") {
            None => Precision::Default,
            Some("highest") => Precision::Highest,
            Some(other) => return Err(format!("unknown precision `{other}`")),
        };
        Ok(Numerics { result, precision })
    }

    fn scan(&mut self) -> Parsed<Scan> {
        let (length, reverse) = (self.one("length")?, self.one("reverse")?);
        Ok(Scan { length, carries: self.one("carries")?, stacks: self.one("stacks")?, reverse })
    }

    fn collective(&mut self, exchange: Exchange) -> Parsed<Op> {
        Ok(Op::Collective(Collective { exchange, ranks: self.list("ranks")?.into() }))
    }

    fn text(&mut self, name: &str) -> Parsed<String> {
        let quoted = self.0.shift_remove(name).unwrap_or_default();
        serde_json::from_str(quoted).map_err(|_| format!("`{name}` must be a JSON string"))
    }

    fn check(&mut self) -> Parsed<Check> {
        let requirement = match self.one::<String>("requires")?.as_str() {
            "index" => Requirement::Index { size: self.one("size")? },
            "signed_index" => Requirement::SignedIndex { size: self.one("size")? },
            "start" => Requirement::Start { size: self.one("size")?, len: self.one("len")? },
            "label" => Requirement::Label { classes: self.one("classes")?, ignored: self.one("ignored")? },
            "up_to" => Requirement::UpTo { noun: interned(self.text("noun")?), most: self.one("most")? },
            "divisor" => Requirement::Divisor,
            "mask" => Requirement::Mask,
            "probability" => Requirement::Probability,
            "positive" => Requirement::Positive,
            "not_negative" => Requirement::NotNegative,
            "greatest_logit" => Requirement::GreatestLogit,
            other => return Err(format!("unknown requirement `{other}`")),
        };
        Ok(Check { op: interned(self.text("op")?), requirement, site: None })
    }

    /// `ty` is that of the node.
    fn kernel(&mut self, ty: &Type) -> Parsed<Kernel> {
        let settings = match self.0.contains_key("config") {
            true => Settings::Config(self.text("config")?),
            false => Settings::Description(self.list("description")?),
        };
        let results = match self.0.shift_remove("results") {
            Some(types) => types.split_terminator(';').map(parse_type).collect::<Parsed<_>>()?,
            None => vec![ty.clone()],
        };
        let mut layouts = Vec::new();
        while self.0.contains_key(&*format!("layout{}", layouts.len())) {
            layouts.push(self.axes(&format!("layout{}", layouts.len()))?);
        }
        Ok(Kernel { name: self.one("name")?, settings, results, layouts })
    }

    fn windows(&mut self) -> Parsed<Vec<Window>> {
        let (stride, low, high) = (self.list("stride")?, self.list("low")?, self.list("high")?);
        let (input, kernel) = (self.list("input_dilation")?, self.list("kernel_dilation")?);
        if [low.len(), high.len(), input.len(), kernel.len()] != [stride.len(); 4] {
            return Err("each window attribute needs one value for each spatial axis".into());
        }
        let window = |i: usize| Window {
            stride: stride[i],
            low: low[i],
            high: high[i],
            input_dilation: input[i],
            kernel_dilation: kernel[i],
        };
        Ok((0..stride.len()).map(window).collect())
    }
}

/// A check's words are the library's own, so there are few.
fn interned(text: String) -> &'static str {
    static WORDS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut words = WORDS.lock();
    let word = words.get(text.as_str()).copied().unwrap_or_else(|| text.leak());
    words.insert(word);
    word
}

fn parse_list<T: FromStr>(text: &str) -> Parsed<Vec<T>> {
    let items = text.split_terminator(',').map(str::trim);
    items.map(|item| item.parse().map_err(|_| format!("cannot read the value `{item}`"))).collect()
}

fn parse_type(text: &str) -> Parsed<Type> {
    let parts = text.strip_suffix(']').and_then(|text| text.split_once('['));
    let (name, sizes) = parts.ok_or_else(|| format!("expected a type such as f32[2, 3], got `{text}`"))?;
    Ok(Type::new(parse_dtype(name)?, &parse_list(sizes)?))
}

fn parse_dtype(name: &str) -> Parsed<DType> {
    DType::ALL.into_iter().find(|dtype| dtype.name() == name).ok_or_else(|| format!("unknown dtype `{name}`"))
}

fn parse_op(name: &str, with: &mut Attributes, ty: &Type) -> Parsed<Op> {
    let len_of = |axis: usize| ty.shape.get(axis).copied().ok_or(format!("axis {axis} is out of range"));
    Ok(match name {
        "input" => Op::Input(with.one("number")?, ty.clone()),
        "scalar" => Op::Scalar(with.one("number")?, ty.clone()),
        "scalars" => Op::Scalars(with.one("first")?, ty.clone()),
        "result" => Op::Result(with.one("number")?, ty.clone()),
        "constant" if with.0.contains_key("bits") => Op::Constant(with.one("bits")?, ty.clone()),
        "constant" if ty.dtype.is_float() => Op::constant(Number::Float(with.one("value")?), ty.clone()),
        "constant" => Op::constant(Number::Int(with.one("value")?), ty.clone()),
        "iota" => Op::Iota(with.one("axis")?, ty.clone()),
        "random" => Op::Random(ty.shape.clone()),
        "select" => Op::Select,
        "convert" => Op::Convert(ty.dtype),
        "broadcast" => Op::Broadcast { axes: with.axes("axes")?, shape: ty.shape.clone() },
        "reshape" => Op::Reshape(ty.shape.clone()),
        "transpose" => Op::Transpose(with.axes("axes")?),
        "reverse" => Op::Reverse(with.axes("axes")?),
        "slice" => {
            let axis = with.one("axis")?;
            Op::Slice { axis, start: with.one("start")?, len: len_of(axis)?, stride: with.one("stride")? }
        }
        "pad" => Op::Pad {
            axis: with.one("axis")?,
            low: with.one("low")?,
            high: with.one("high")?,
            interior: with.one("interior")?,
        },
        "concat" => Op::Concat(with.one("axis")?),
        "dynamic_slice" => {
            let axis = with.one("axis")?;
            Op::DynamicSlice { axis, len: len_of(axis)? }
        }
        "dynamic_update" => Op::DynamicUpdate(with.one("axis")?),
        "gather" => Op::Gather(with.indexing()?),
        "scatter_max" => Op::ScatterMax(with.indexing()?),
        "scatter_add" => Op::ScatterAdd(with.indexing()?),
        "cumsum" => Op::Cumsum(with.one("axis")?),
        "argsort" => Op::Argsort {
            axis: with.one("axis")?,
            descending: with.one("descending")?,
            first: with.optional("first")?,
        },
        "dot" => Op::Dot(Dot {
            batch: [with.axes("lhs_batch")?, with.axes("rhs_batch")?],
            contract: [with.axes("lhs")?, with.axes("rhs")?],
            numerics: with.numerics()?,
        }),
        "conv" => Op::Conv(Conv {
            groups: with.one("groups")?,
            windows: with.windows()?,
            numerics: with.numerics()?,
        }),
        "stop_gradient" => Op::StopGradient,
        "check" => Op::Check(with.check()?),
        "barrier" => Op::Barrier,
        "shard" => Op::Shard(
            Sharding::new(with.list("parts")?.into(), with.list("devices")?)
                .ok_or("the devices must be distinct, and as many for each tile")?,
        ),
        "kernel" => Op::Kernel(with.kernel(ty)?.into()),
        "all_sum" => with.collective(Exchange::AllReduce(Reduction::Sum))?,
        "all_max" => with.collective(Exchange::AllReduce(Reduction::Max))?,
        "all_min" => with.collective(Exchange::AllReduce(Reduction::Min))?,
        "all_copy" => with.one("root").and_then(|root| with.collective(Exchange::Broadcast { root }))?,
        "all_gather" => with.collective(Exchange::AllGather)?,
        "all_to_all" => with.collective(Exchange::AllToAll)?,
        "reduce_scatter" => with.collective(Exchange::ReduceScatter)?,
        _ => match Reduction::ALL.iter().find(|kind| kind.name() == name) {
            Some(&kind) => Op::Reduce(kind, with.axes("axes")?),
            None => (Unary::ALL.iter().copied().map(Op::Unary))
                .chain(Binary::ALL.iter().copied().map(Op::Binary))
                .chain(Comparison::ALL.iter().copied().map(Op::Compare))
                .find(|op| op.name() == name)
                .ok_or_else(|| format!("unknown op `{name}`"))?,
        },
    })
}
