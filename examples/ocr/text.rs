//! From the recogniser's scores to text.

use ringmail::{OpError, OpResult, Tensor};

/// A line whose characters are less certain than this, on average, is left out.
const LEAST_CERTAINTY: f32 = 0.5;

/// What each of the recogniser's classes stands for. The first is the blank between characters, and the last is a space.
pub struct Alphabet(Vec<String>);

impl Alphabet {
    /// `characters` has one on each line.
    pub fn new(characters: &str) -> Alphabet {
        Alphabet([""].into_iter().chain(characters.lines()).chain([" "]).map(String::from).collect())
    }

    /// Takes the likeliest class at each position, and drops repeats and blanks.
    pub fn spell(&self, scores: &Tensor) -> OpResult<Option<String>> {
        if scores.shape().last() != Some(&self.0.len()) {
            return Err(OpError::input(0, format!("is {:?}, expected {} classes", scores.shape(), self.0.len())));
        }
        let likeliest = |scores: &[f32]| {
            let best = scores.iter().copied().fold(0.0, f32::max);
            (scores.iter().position(|&score| score == best).unwrap_or(0), best)
        };
        let mut classes: Vec<_> = scores.as_slice()?.chunks(self.0.len()).map(likeliest).collect();
        classes.dedup_by_key(|(class, _)| *class);
        classes.retain(|&(class, _)| class != 0);
        let certainty = classes.iter().map(|(_, score)| score).sum::<f32>() / classes.len() as f32;
        Ok((certainty >= LEAST_CERTAINTY).then(|| classes.iter().map(|&(class, _)| &*self.0[class]).collect()))
    }
}
