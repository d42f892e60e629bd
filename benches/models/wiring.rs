//! Models whose wiring is new at every step, written as they would be for one sample at a time.

use markstep::nn::GruCell;
use markstep::prelude::*;

use super::research::{floats, indices, initial, training};
use super::trainer::{Workload, mlp, through};

const SAMPLES: usize = 16;
const WIDTH: usize = 128;
const WORDS: usize = 1000;
const CLASSES: usize = 5;

pub fn named(name: &str) -> Option<Workload> {
    Some(match name {
        "tree" => tree(TreeLstm::by_recursion),
        "tree_by_hand" => tree(TreeLstm::by_tables),
        "ragged" => ragged(),
        "modules" => modules(),
        "dropped" => dropped(),
        "adapters" => adapters(),
        _ => return None,
    })
}

/// Knuth's linear congruential generator, so that any language draws the same structures.
struct Draws(u64);

impl Draws {
    fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % count
    }

    /// As `i64[1]`.
    fn tensor_below(&mut self, count: usize) -> Tensor {
        Tensor::new([self.below(count) as i64])
    }
}

/// Each step draws from a seed of its own.
fn drawing<M: Module + Clone + 'static>(
    model: M,
    loss: impl Fn(&M, &mut Draws) -> Tensor + Send + Sync + 'static,
) -> Workload {
    training(initial(model), (0..10_000u64).collect(), move |model, &step| loss(model, &mut Draws(step)))
}

module! {
    #[derive(Clone)]
    struct TreeLstm { emb: Embedding, leaf: Linear, inner: Linear, out: Linear }
    #[derive(Clone)]
    struct Tagger { emb: Embedding, cell: GruCell, out: Linear }
    #[derive(Clone)]
    struct ModuleNetwork { emb: Embedding, unary: Vec<Linear>, binary: Vec<Linear>, out: Linear }
    #[derive(Clone)]
    struct Adapted { base: Linear, down: Vec<Linear>, up: Vec<Linear>, out: Linear }
}

enum Tree {
    Leaf(i64),
    Inner(Box<[Tree; 2]>),
}

impl Tree {
    fn draw(leaves: usize, draws: &mut Draws) -> Tree {
        if leaves == 1 {
            return Tree::Leaf(draws.below(WORDS) as i64);
        }
        let left = 1 + draws.below(leaves - 1);
        Tree::Inner([left, leaves - left].map(|leaves| Tree::draw(leaves, draws)).into())
    }
}

/// A binary TreeLSTM classifies 16 trees of 8 to 39 leaves. `roots` gives the state of each one's root.
fn tree(roots: fn(&TreeLstm, &[Tree]) -> Tensor) -> Workload {
    let model = TreeLstm {
        emb: Embedding::new(WORDS, WIDTH),
        leaf: Linear::new(WIDTH, 2 * WIDTH),
        inner: Linear::new(2 * WIDTH, 5 * WIDTH),
        out: Linear::new(WIDTH, CLASSES),
    };
    drawing(model, move |model, draws| {
        let trees = Vec::from_iter((0..SAMPLES).map(|_| Tree::draw(8 + draws.below(32), draws)));
        let labels = Tensor::new(Vec::from_iter((0..SAMPLES).map(|_| draws.below(CLASSES) as i64)));
        cross_entropy(&model.out.forward(&roots(model, &trees)), &labels)
    })
}

/// The hidden state and the memory, each with a row for each node.
type State = [Tensor; 2];

impl TreeLstm {
    fn leaves(&self, words: &Tensor) -> State {
        let parts = self.leaf.forward(&self.emb.forward(words)).chunk(2, 1);
        [parts[0].sigmoid() * parts[1].tanh(), parts[1].clone()]
    }

    fn parents(&self, [left, left_memory]: &State, [right, right_memory]: &State) -> State {
        let gates = self.inner.forward(&Tensor::cat([left, right], 1)).chunk(5, 1);
        let memory = gates[0].sigmoid() * gates[1].tanh()
            + gates[2].sigmoid() * left_memory
            + gates[3].sigmoid() * right_memory;
        [gates[4].sigmoid() * memory.tanh(), memory]
    }

    fn state(&self, tree: &Tree) -> State {
        match tree {
            Tree::Leaf(word) => self.leaves(&Tensor::new([*word])),
            Tree::Inner(children) => self.parents(&self.state(&children[0]), &self.state(&children[1])),
        }
    }

    fn by_recursion(&self, trees: &[Tree]) -> Tensor {
        Tensor::cat(trees.iter().map(|tree| self.state(tree)[0].clone()), 0)
    }

    /// The same with one table of states, whose inner nodes a scan fills in turns.
    fn by_tables(&self, trees: &[Tree]) -> Tensor {
        let mut plan = Plan::default();
        let roots = Vec::from_iter(trees.iter().map(|tree| plan.place(tree).0));
        let Plan { mut words, mut turns } = plan;
        words.resize(MAX_LEAVES, 0);
        turns.resize(turns.len().next_multiple_of(8), Vec::new());
        for turn in &mut turns {
            turn.resize(TURN, [0; 2]);
        }
        let starts =
            Tensor::new(Vec::from_iter((0..turns.len()).map(|turn| (MAX_LEAVES + TURN * turn) as i64)));
        let table = Tensor::cat(
            [
                Tensor::cat(self.leaves(&Tensor::new(words)), 1),
                Tensor::zeros([TURN * turns.len(), 2 * WIDTH]),
            ],
            0,
        );
        let (table, ()) =
            markstep::scan(&table, &(Tensor::new(turns), starts), |table, (children, start)| {
                let [left, right] = [0, 1].map(|side| {
                    let parts = table.index_select(0, &children.i((.., side))).chunk(2, 1);
                    [parts[0].clone(), parts[1].clone()]
                });
                (table.slice_update(0, start, &Tensor::cat(self.parents(&left, &right), 1)), ())
            });
        table.index_select(0, &Tensor::new(roots)).narrow(1, 0, WIDTH)
    }
}

const MAX_LEAVES: usize = 39 * SAMPLES;
/// The nodes of one turn.
const TURN: usize = 32;

#[derive(Default)]
struct Plan {
    words: Vec<i64>,
    /// The rows of each node's children.
    turns: Vec<Vec<[i64; 2]>>,
}

impl Plan {
    /// The row of the tree's root, and the first turn that can read it.
    fn place(&mut self, tree: &Tree) -> (i64, usize) {
        let [(left, left_turn), (right, right_turn)] = match tree {
            Tree::Leaf(word) => {
                self.words.push(*word);
                return (self.words.len() as i64 - 1, 0);
            }
            Tree::Inner(children) => children.each_ref().map(|child| self.place(child)),
        };
        let mut turn = left_turn.max(right_turn);
        while self.turns.get(turn).is_some_and(|nodes| nodes.len() == TURN) {
            turn += 1;
        }
        self.turns.resize(self.turns.len().max(turn + 1), Vec::new());
        self.turns[turn].push([left, right]);
        ((MAX_LEAVES + TURN * turn + self.turns[turn].len() - 1) as i64, turn + 1)
    }
}

/// A GRU tags each word of 16 sentences of 8 to 39 words.
fn ragged() -> Workload {
    let model = Tagger {
        emb: Embedding::new(WORDS, WIDTH),
        cell: GruCell::new(WIDTH, WIDTH),
        out: Linear::new(WIDTH, CLASSES),
    };
    drawing(model, |model, draws| {
        let mut total = Tensor::zeros(());
        for _ in 0..SAMPLES {
            let mut state = Tensor::zeros([1, WIDTH]);
            for _ in 0..8 + draws.below(32) {
                state = model.cell.forward(&model.emb.forward(&draws.tensor_below(WORDS)), &state);
                total += cross_entropy(&model.out.forward(&state), &draws.tensor_below(CLASSES));
            }
        }
        total / SAMPLES as f64
    })
}

/// Each of 64 samples is an expression of its own, five deep, over four modules of one operand and two of two.
fn modules() -> Workload {
    fn evaluate(model: &ModuleNetwork, depth: usize, draws: &mut Draws) -> Tensor {
        if depth == 0 {
            return model.emb.forward(&draws.tensor_below(WORDS));
        }
        let choice = draws.below(model.unary.len() + model.binary.len());
        let first = evaluate(model, depth - 1, draws);
        match choice.checked_sub(model.unary.len()) {
            None => model.unary[choice].forward(&first).relu(),
            Some(choice) => model.binary[choice]
                .forward(&Tensor::cat([first, evaluate(model, depth - 1, draws)], 1))
                .tanh(),
        }
    }
    let model = ModuleNetwork {
        emb: Embedding::new(WORDS, WIDTH),
        unary: mlp(&[WIDTH; 5]),
        binary: (0..2).map(|_| Linear::new(2 * WIDTH, WIDTH)).collect(),
        out: Linear::new(WIDTH, CLASSES),
    };
    drawing(model, |model, draws| {
        let loss =
            |_| cross_entropy(&model.out.forward(&evaluate(model, 5, draws)), &draws.tensor_below(CLASSES));
        (0..64).map(loss).sum::<Tensor>() / 64.0
    })
}

/// 24 residual blocks on a batch of 256, of which each step skips one in four.
fn dropped() -> Workload {
    let blocks = Vec::from_iter((0..24).map(|_| mlp(&[WIDTH, 2 * WIDTH, WIDTH])));
    let batch = (floats("x", &[256, WIDTH], 1.0), indices("y", &[256], WIDTH as u32));
    drawing(blocks, move |blocks, draws| {
        let mut x = batch.0.clone();
        for block in blocks.iter().filter(|_| draws.below(4) > 0) {
            x = &x + through(block, &x, Tensor::relu);
        }
        cross_entropy(&x, &batch.1)
    })
}

/// Each of 64 sequences of 32 goes through one layer and its own of 16 LoRA adapters, some of which no sequence has.
fn adapters() -> Workload {
    let layers = |inputs, outputs| (0..16).map(|_| Linear::new(inputs, outputs).without_bias()).collect();
    let model = Adapted {
        base: Linear::new(WIDTH, WIDTH),
        down: layers(WIDTH, 8),
        up: layers(8, WIDTH),
        out: Linear::new(WIDTH, CLASSES),
    };
    let batch = (floats("x", &[64, 32, WIDTH], 1.0), indices("y", &[64 * 32], CLASSES as u32));
    drawing(model, move |model, draws| {
        let (x, labels) = &batch;
        let owners =
            Tensor::new(Vec::from_iter((0..x.size(0)).map(|_| draws.below(model.down.len()) as i64)));
        let mut y = model.base.forward(x);
        for (number, (down, up)) in model.down.iter().zip(&model.up).enumerate() {
            let is_own = owners.eq(number);
            y = y.index_put([&is_own], up.forward(&down.forward(&x.i(&is_own))) * 2.0, true);
        }
        cross_entropy(&model.out.forward(&y.relu()).flatten(0, 1), labels)
    })
}
