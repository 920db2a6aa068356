//! The stages. Each changes its frame where it lies.

use ringleader::task;

use crate::y4m::Frame;

/// The chroma of grey.
const NEUTRAL: u8 = 128;

#[task]
pub fn invert(mut frame: Frame) -> Frame {
    frame.samples.iter_mut().for_each(|sample| *sample = 255 - *sample);
    frame
}

/// The mean of each sample and its eight neighbours.
#[task]
pub fn blur(mut frame: Frame) -> Frame {
    for (width, samples) in frame.planes_mut() {
        convolve(width, samples, |rows| {
            ((rows.as_flattened().iter().sum::<i16>() + 4) as u16 / 9) as u8
        });
    }
    frame
}

/// The Sobel gradient of the luma, in grey.
#[task]
pub fn edges(mut frame: Frame) -> Frame {
    let mut planes = frame.planes_mut();
    if let Some((width, luma)) = planes.next() {
        convolve(width, luma, |[[a, b, c], [d, _, f], [g, h, i]]| {
            let (across, down) = (c + 2 * f + i - a - 2 * d - g, g + 2 * h + i - a - 2 * b - c);
            (across.abs() + down.abs()).min(255) as u8
        });
    }
    planes.take(2).for_each(|(_, chroma)| chroma.fill(NEUTRAL));
    frame
}

/// Replaces each sample by a function of the old ones around it. The border is repeated outwards.
fn convolve(width: usize, samples: &mut [u8], kernel: impl Fn([[i16; 3]; 3]) -> u8) {
    let pad = |copy: &mut Vec<u8>, row: &[u8]| {
        copy.clear();
        [&row[..1], row, &row[width - 1..]].into_iter().for_each(|part| copy.extend(part));
    };
    let mut rows: [Vec<u8>; 3] = Default::default();
    rows.iter_mut().for_each(|copy| pad(copy, &samples[..width]));
    for start in (0..samples.len()).step_by(width) {
        rows.rotate_left(1);
        pad(&mut rows[2], &samples[(start + width).min(samples.len() - width)..][..width]);
        let [above, level, below] = rows.each_ref().map(|row| &row[..width + 2]);
        for (x, sample) in samples[start..][..width].iter_mut().enumerate() {
            let three = |row: &[u8]| [row[x].into(), row[x + 1].into(), row[x + 2].into()];
            *sample = kernel([three(above), three(level), three(below)]);
        }
    }
}
