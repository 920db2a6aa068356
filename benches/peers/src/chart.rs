//! Draws the README's chart: a bar to each contender's median, and a line on to its 99th percentile.

use plotters::coord::ranged1d::SegmentValue::{CenterOf, Exact};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::table::Figure::{P50, P99};
use crate::table::Latency;

const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
const OTHERS: RGBColor = RGBColor(0xa8, 0xb0, 0xb8);

/// The first bar is ringleader's.
pub fn draw(path: &str, bars: &[Latency]) -> Result<(), Box<dyn std::error::Error>> {
    let area = SVGBackend::new(path, (800, 90 + 40 * bars.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let least = 10_f64.powf(bars.iter().map(|it| it.p50).fold(f64::MAX, f64::min).log10().floor());
    let most = bars.iter().map(|it| it.p99).fold(0.0, f64::max) * 12.0;
    let last = bars.len() - 1;
    let mut chart = ChartBuilder::on(&area)
        .caption("One call and its result: p50 and p99, on a log scale", ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(200)
        .build_cartesian_2d((least..most).log_scale(), (0..last).into_segmented())?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 17))
        .x_labels(6)
        .x_label_formatter(&|&time| P50.show(time))
        .y_label_formatter(&|row| match row {
            CenterOf(row) => bars[last - row].name.into(),
            _ => String::new(),
        })
        .draw()?;
    let text = TextStyle::from(("sans-serif", 16)).pos(Pos::new(HPos::Left, VPos::Center));
    for (row, bar) in bars.iter().rev().enumerate() {
        let colour = if row == last { OURS } else { OTHERS };
        let corners = [(least, Exact(row)), (bar.p50, Exact(row + 1))];
        let mut median = Rectangle::new(corners, colour.filled());
        median.set_margin(8, 8, 0, 0);
        let tail = [bar.p50, bar.p99].map(|time| (time, CenterOf(row)));
        let label = format!("{}, {}", P50.show(bar.p50), P99.show(bar.p99));
        let plot = chart.plotting_area();
        plot.draw(&median)?;
        plot.draw(&PathElement::new(tail, colour.stroke_width(2)))?;
        plot.draw(&Text::new(label, (bar.p99 * 1.1, CenterOf(row)), text.clone()))?;
    }
    Ok(area.present()?)
}
