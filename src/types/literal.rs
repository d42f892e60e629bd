//! Arrays in host memory.

use half::{bf16, f16};

use super::{DType, Element, Error, Number, Result, Type};

/// A dense row-major array of little-endian elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Literal {
    ty: Type,
    bytes: Vec<u8>,
}

impl Literal {
    pub fn from_bytes(ty: Type, bytes: Vec<u8>) -> Literal {
        assert_eq!(ty.bytes(), bytes.len(), "the bytes must fill a {ty}");
        Literal { ty, bytes }
    }

    pub fn from_slice<T: Element>(values: &[T], shape: &[usize]) -> Literal {
        Literal::from_bytes(Type::new(T::DTYPE, shape), T::as_bytes(values).to_vec())
    }

    pub fn zeros(ty: Type) -> Result<Literal> {
        let bytes = bytemuck::try_zeroed_vec(ty.bytes())
            .map_err(|()| Error::OutOfMemory(format!("the host cannot allocate a {ty}")))?;
        Ok(Literal { ty, bytes })
    }

    /// Builds an array from each element's bit pattern.
    pub fn from_bits(ty: Type, bits: impl IntoIterator<Item = u64>) -> Result<Literal> {
        fn fill<const SIZE: usize>(bytes: &mut [u8], bits: impl IntoIterator<Item = u64>) {
            for (element, bits) in bytes.chunks_exact_mut(SIZE).zip(bits) {
                element.copy_from_slice(&bits.to_le_bytes()[..SIZE]);
            }
        }
        let mut literal = Literal::zeros(ty)?;
        match literal.ty.dtype.size() {
            1 => fill::<1>(&mut literal.bytes, bits),
            2 => fill::<2>(&mut literal.bytes, bits),
            4 => fill::<4>(&mut literal.bytes, bits),
            _ => fill::<8>(&mut literal.bytes, bits),
        }
        Ok(literal)
    }

    pub fn ty(&self) -> &Type {
        &self.ty
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// One entry of the first axis.
    pub fn row(&self, index: usize) -> Literal {
        let ty = Type::new(self.ty.dtype, &self.ty.shape[1..]);
        let bytes = self.bytes[index * ty.bytes()..][..ty.bytes()].to_vec();
        Literal { ty, bytes }
    }

    /// Each element's bit pattern.
    pub fn bits(&self) -> impl Iterator<Item = u64> {
        self.bytes.chunks_exact(self.ty.dtype.size()).map(word)
    }

    pub fn number(&self, offset: usize) -> Number {
        let size = self.ty.dtype.size();
        self.ty.dtype.decode(word(&self.bytes[offset * size..][..size]))
    }

    pub fn numbers(&self) -> impl Iterator<Item = Number> {
        self.bits().map(|bits| self.ty.dtype.decode(bits))
    }

    pub fn cast(&self, dtype: DType) -> Result<Literal> {
        let (ty, halves) = (self.ty.with_dtype(dtype), self.bytes.as_chunks().0.iter().copied());
        let bits = |x: f32| u64::from(x.to_bits());
        // A whole model's weights may be widened, which takes seconds by way of `Number`.
        match (self.ty.dtype, dtype) {
            (DType::BF16, DType::F32) => {
                Literal::from_bits(ty, halves.map(|x| bits(bf16::from_le_bytes(x).into())))
            }
            (DType::F16, DType::F32) => {
                Literal::from_bits(ty, halves.map(|x| bits(f16::from_le_bytes(x).into())))
            }
            _ => Literal::from_bits(ty, self.numbers().map(|number| dtype.encode(number))),
        }
    }

    /// The elements as `T`, which must be able to hold any value of this array's dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE == self.ty.dtype {
            Ok(T::from_bytes(&self.bytes))
        } else if T::DTYPE.holds(self.ty.dtype) {
            self.cast(T::DTYPE)?.to_vec()
        } else {
            Err(Error::Read(format!("{} cannot hold every value of a {}; cast it first", T::DTYPE, self.ty)))
        }
    }
}

fn word(element: &[u8]) -> u64 {
    element.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}
