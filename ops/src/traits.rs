//! What a built-in op says of itself, for the optimiser and the planner.

use std::fmt::Debug;
use std::ops::Range;

use ringmail_devices::{DType, Shape};
use smallvec::SmallVec;

use crate::context::Inputs;
pub use crate::cpu::blocks::stored::Blocks;
pub use crate::cpu::dense::gate::{Curve, Gate};
pub use crate::cpu::dense::pointwise::Clamp;
pub use crate::cpu::elementwise::pairwise::BinaryFunction;
use crate::cpu::elementwise::strided::Strided;
pub use crate::cpu::elementwise::unary::UnaryFunction;
pub use crate::images::{Conv, Order, Pool};
pub use crate::permutation::Permutation;
pub use crate::plain_path::PlainPath;

/// What an op says of itself. The default, which users' ops have, allows nothing.
#[derive(Default)]
pub struct Traits<'a> {
    /// The part that it can play in a pattern.
    pub kind: Kind<'a>,
    /// Whether it takes images that have their channels last in memory.
    pub layouts: Layouts,
    /// How large its outputs can be.
    pub growth: Growth,
    /// Whether it saves work if it is given its first output alone.
    pub has_optional_outputs: bool,
    /// Whether it is quicker on a GPU if outputs of one shape are evenly spaced in memory.
    pub writes_outputs_together: bool,
    /// Whether it only picks rows of input 0, which may then stay packed or in 16 bits.
    pub picks_rows: bool,
    /// Whether it works on each row by itself.
    pub by_rows: ByRows,
    /// For `Reshape`, what it is asked for.
    pub new_shape: Option<NewShape<'a>>,
    /// For a slice or a split, how it cuts images that have their channels last.
    pub cuts: Option<&'a dyn Cuts>,
    /// Whether it reads only as many bytes as it writes, however large its input is.
    pub reads_what_it_writes: bool,
    /// For an op that packs weights, what tells its way of packing from others.
    pub packing: Option<&'a dyn Debug>,
    /// Whether it does something else in each run, even on the same inputs, so that a GPU must not replay it.
    pub differs_by_run: bool,
    /// What its kernel for a GPU does with tensors in pages.
    pub paging: Paging,
    /// What it carries, if it is at the edge of a host's part of a net.
    pub crossing: Option<Crossing<'a>>,
    /// The unusual types that it takes on the CPU alone.
    pub plain_path: Option<PlainPath>,
}

/// How an op works on **rows**, which lie along the last axis. If on each by itself, several tensors' rows can go through it at once.
#[derive(Clone, Copy, Debug, Default)]
pub enum ByRows {
    /// Nothing is promised.
    #[default]
    No,
    /// It does if this axis is the last. Its inputs broadcast.
    Along(i64),
    /// It multiplies input 0 by `count` constant matrices. The first has its bias in input `bias`, and each other `step` inputs
    /// later. A bias is followed by a residual, and both broadcast.
    #[expect(missing_docs, reason = "see above")]
    Products { bias: usize, step: usize, count: usize },
}

/// The arguments of `Reshape`.
#[derive(Clone, Copy, Debug)]
pub struct NewShape<'a> {
    /// The dimensions, unless input 1 holds them.
    pub wanted: Option<&'a [i64]>,
    /// Whether a 0 is a size.
    pub allow_zero: Option<bool>,
}

/// The shape of each output, and where its elements lie in input 0.
pub type Parts = SmallVec<[(Shape, Strided); 2]>;

/// An op whose outputs are parts of input 0, with all its axes.
pub trait Cuts {
    /// The parts, if input 0 has its channels last. It is `None` if the op would fail or a part is empty.
    fn parts_of_images(&self, inputs: &Inputs<'_>) -> Option<Parts>;
}

/// What a kernel for a GPU does with tensors in pages. An input that is not named here gets a copy in one piece.
#[derive(Clone, Debug, Default)]
pub struct Paging {
    /// The outputs that can be in pages.
    pub appends: [Option<Append>; 2],
    /// The inputs that it reads in pages, besides the pasts of those.
    pub reads: Range<usize>,
}

/// An output that is an input followed by new positions, if both have four dimensions.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "see above")]
pub struct Append {
    pub past: usize,
    pub output: usize,
}

impl Paging {
    /// It appends to this input, as output 0.
    pub fn appends_to(past: usize) -> Paging {
        Paging { appends: [Some(Append { past, output: 0 }), None], reads: 0..0 }
    }
}

/// The sending or the receiving of one blob version, or of a mere token, between hosts.
#[derive(Clone, Copy, Debug)]
pub struct Crossing<'a> {
    /// Whether this is the sender's side.
    pub is_send: bool,
    /// The number by which both sides know it.
    pub channel: u32,
    /// The blob's name, unless this is only a wait.
    pub blob: Option<&'a str>,
}

impl<'a> Traits<'a> {
    /// The traits of an op of this kind that allows nothing else.
    pub fn of(kind: Kind<'a>) -> Traits<'a> {
        Traits { kind, ..Traits::default() }
    }

    /// The same with these layouts.
    pub fn layouts(self, layouts: Layouts) -> Traits<'a> {
        Traits { layouts, ..self }
    }

    /// The same for an op that goes by rows in this way.
    pub fn by_rows(self, by_rows: ByRows) -> Traits<'a> {
        Traits { by_rows, ..self }
    }

    /// The same with this plain path.
    pub fn plain_path(self, path: PlainPath) -> Traits<'a> {
        Traits { plain_path: Some(path), ..self }
    }

    /// Whether the op takes its plain path, given what is known of the types of its inputs.
    pub fn is_plain_for(&self, dtype_of: impl Fn(usize) -> Option<DType>) -> bool {
        self.plain_path.as_ref().is_some_and(|path| path.taken_for(dtype_of).is_some())
    }

    /// The same with this growth.
    pub fn growth(self, growth: Growth) -> Traits<'a> {
        Traits { growth, ..self }
    }
}

/// What an op computes, as far as patterns care.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[expect(missing_docs, reason = "most are named as their ops and arguments are")]
pub enum Kind<'a> {
    #[default]
    Other,
    /// The output is input 0.
    Identity,
    /// As `Identity`, on the device that writes input 1.
    CopyBeside,
    /// It gives a tensor of this many elements that the net itself holds.
    Constant(usize),
    /// It reads only the shapes of its inputs.
    Sizes,
    Cast(DType),
    /// It casts input 0 to the type of input 1.
    CastLike,
    Unary(UnaryFunction),
    /// GELU or SiLU.
    Gate(Gate),
    /// Its bounds are inputs 1 and 2.
    Clamp,
    /// It broadcasts as NumPy does.
    Binary(BinaryFunction),
    /// Input 1 lines up with input 0 from this axis on, or else with its end, as in Caffe2.
    AlignedBinary(BinaryFunction, Option<usize>),
    /// It adds tensors of one shape.
    Sum,
    Collective(Collective),
    Where,
    IsNan,
    /// A mean that keeps the rank, over these axes or those in input 1.
    Mean(&'a [i64]),
    LayerNorm {
        axis: i64,
        epsilon: f32,
        centres: bool,
    },
    BatchNorm {
        epsilon: f32,
        order: Order,
    },
    /// It works on this axis, alone or with those after it.
    Softmax(i64),
    Transpose(&'a Permutation),
    Reshape,
    /// It adds these axes, or those in input 1.
    Unsqueeze(Option<&'a [i64]>),
    Expand,
    /// Its starts, ends, axes and steps, where they are not inputs 1 to 4.
    Slice([Option<&'a [i64]>; 4]),
    Concat(i64),
    /// It picks slices along an axis, the same for all of input 0. With `wraps`, a negative index counts from the end.
    Gather {
        axis: i64,
        wraps: bool,
    },
    /// NumPy's product.
    MatMul,
    /// `Gemm` with no factors and an untransposed first input.
    Gemm {
        transposes_weights: bool,
    },
    MatMulInteger,
    QLinearMatMul,
    /// `MatMulNBits`, and whether it rounds its input to 8 bits.
    BlockProduct {
        blocks: &'a Blocks,
        rounds: bool,
    },
    FullyConnected {
        axis: i64,
        weight_axis: i64,
    },
    Conv(&'a Conv),
    ConvInteger(&'a Conv),
    QLinearConv(&'a Conv),
    /// A maximum or a mean, in NCHW order.
    Pool(&'a Pool),
    /// It has one scale, or one for each slice across an axis.
    Quantise,
    /// It has one scale, or one for each slice across this axis.
    Dequantise(i64),
    /// `RNN`, `GRU` or `LSTM`, with how many of its gates a step's first product is for.
    Recurrent {
        gates: usize,
        early_gates: usize,
    },
}

/// An op with an input and an output for each of several devices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    /// Each gets the sum.
    AllReduce,
    /// Each gets its own row of the sum.
    ReduceScatter,
    /// Each gets all the inputs, stacked.
    AllGather,
    /// Each gets the input at this position.
    Broadcast(usize),
}

/// How an op deals with images that have their channels last in memory. Unless said, only its output 0 can be one.
#[derive(Clone, Debug, Default)]
pub enum Layouts {
    /// It takes none.
    #[default]
    Standard,
    /// It takes one as input 0 and as these further inputs.
    Reads(Range<usize>),
    /// As `Reads`, and it writes one whatever it reads.
    Starts(Range<usize>),
    /// It takes one as input 0, and any of its outputs can be one.
    Cuts,
    /// It knows nothing of layouts, but goes element by element, so it can work on tensors as they lie.
    Pointwise {
        /// Whether its inputs broadcast as NumPy's do.
        broadcasts: bool,
    },
    /// It knows nothing of layouts, and joins its inputs along axis 1.
    JoinsChannels,
}

impl Layouts {
    /// It takes one as input 0.
    pub const FIRST: Layouts = Layouts::Reads(0..0);
    /// It takes one as any input.
    pub const ALL: Layouts = Layouts::Reads(1..usize::MAX);

    /// These layouts, for an op on images of this order. Images whose shape has the channels last need none.
    pub fn in_order(self, order: Order) -> Layouts {
        if order == Order::Nchw { self } else { Layouts::Standard }
    }
}

/// How large an op's outputs can be, and how much work they take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Growth {
    /// Nothing is promised.
    #[default]
    Any,
    /// It only converts or rearranges one tensor.
    Converts,
    /// It gives little if it is given little.
    Combines,
    /// It fills a tensor of any size, such as nets also make shapes with.
    Fills,
}
