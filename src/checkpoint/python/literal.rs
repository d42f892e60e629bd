//! The Python literals that the header of a NumPy array is made of.

use winnow::ascii::{dec_uint, multispace0, take_escaped};
use winnow::combinator::{alt, delimited, fail, opt, preceded, separated, separated_pair, terminated};
use winnow::error::EmptyError;
use winnow::token::{any, none_of, one_of};
use winnow::{Parser, Result};

/// A record's dtype takes two levels for each record inside it.
const MAX_DEPTH: usize = 64;

#[derive(Clone)]
pub enum Literal<'a> {
    Bool(bool),
    Count(u64),
    /// As it is spelled between its quotes.
    Text(&'a [u8]),
    /// A tuple or a list.
    Sequence(Vec<Literal<'a>>),
}

/// The entries of a dictionary whose keys are strings. `None` if `text` is anything else.
pub fn dictionary(text: &[u8]) -> Option<Vec<(&[u8], Literal<'_>)>> {
    let entry = separated_pair(padded(string), b':', |input: &mut _| literal(input, 0));
    padded(listed(b'{', entry, b'}')).parse(text).ok()
}

fn literal<'a>(input: &mut &'a [u8], depth: usize) -> Result<Literal<'a>, EmptyError> {
    if depth > MAX_DEPTH {
        return fail(input);
    }
    let item = |input: &mut &'a [u8]| literal(input, depth + 1);
    padded(alt((
        "True".value(Literal::Bool(true)),
        "False".value(Literal::Bool(false)),
        // Python 2 ended a long integer with `L`.
        terminated(dec_uint, opt(b'L')).map(Literal::Count),
        string.map(Literal::Text),
        listed(b'(', item, b')').map(Literal::Sequence),
        listed(b'[', item, b']').map(Literal::Sequence),
    )))
    .parse_next(input)
}

fn string<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], EmptyError> {
    let quote = preceded(opt(b'u'), one_of([b'\'', b'"'])).parse_next(input)?;
    terminated(take_escaped(none_of([quote, b'\\']), b'\\', any), quote).parse_next(input)
}

fn listed<'a, T>(
    open: u8,
    item: impl Parser<&'a [u8], T, EmptyError>,
    close: u8,
) -> impl Parser<&'a [u8], Vec<T>, EmptyError> {
    delimited(open, separated(0.., item, b','), (opt(b','), multispace0, close))
}

fn padded<'a, T>(parser: impl Parser<&'a [u8], T, EmptyError>) -> impl Parser<&'a [u8], T, EmptyError> {
    delimited(multispace0, parser, multispace0)
}
