//! The charts in the manual.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::{Curve, ours::Timeline};

const SIZE: (u32, u32) = (720, 360);
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

pub fn latency(path: &Path, curves: &[Curve]) -> Result<()> {
    let area = SVGBackend::new(path, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let mut builder = ChartBuilder::on(&area);
    builder.margin(20).x_label_area_size(40).y_label_area_size(50);
    let mut chart = builder.build_cartesian_2d((500.0..2e6).log_scale(), (0.2..1e3).log_scale())?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).x_label_formatter(&|rate| format!("{rate:.0}"));
    mesh.x_desc("transfers a second, at a fixed rate").y_desc("median latency, ms").draw()?;
    for (curve, colour) in curves.iter().zip(COLOURS) {
        let points = curve.points.iter().map(|point| (point.per_second, point.p50_ms));
        let series = chart.draw_series(LineSeries::new(points, colour.stroke_width(2)).point_size(2))?;
        series
            .label(curve.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}

pub fn failover(path: &Path, Timeline { fault, measured }: &Timeline) -> Result<()> {
    let area = SVGBackend::new(path, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let milliseconds =
        |at: &std::time::Instant| (*at - *fault).as_secs_f64() * 1e3 - (*fault - *at).as_secs_f64() * 1e3;
    let answers = measured.answers.iter().map(|(at, count)| (milliseconds(at), *count as f64));
    let (mut steps, mut total) = (Vec::new(), 0.0);
    for (at, count) in answers.filter(|(at, _)| (-30.0..60.0).contains(at)) {
        steps.extend([(at, total), (at, total + count)]);
        total += count;
    }
    let mut builder = ChartBuilder::on(&area);
    let mut chart = builder
        .margin(20)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(-30.0..60.0, 0.0..total.max(1.0))?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .y_label_formatter(&|count| format!("{count:.0}"))
        .x_desc("ms after kill -9 of the primary")
        .y_desc("transfers answered")
        .draw()?;
    chart.draw_series(LineSeries::new(steps, COLOURS[0].stroke_width(2)))?;
    Ok(area.present()?)
}
