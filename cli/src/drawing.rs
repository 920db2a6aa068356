//! Draws a graph as lines down the left of a table, with a row for each vertex.

use std::collections::BTreeSet;

use ringleader::status::{EdgeEnd, EdgeStatus};

/// The vertices, each after its senders, with the drawing for its row.
///
/// A vertex has a line that runs down to its last receiver. `●` begins a line, and `■` is a vertex that
/// has none. A row joins the lines of all that send to its vertex.
pub fn rows(edges: &[EdgeStatus]) -> Vec<(EdgeEnd, String)> {
    let vertices: BTreeSet<_> = edges.iter().flat_map(|it| [it.from, it.to]).collect();
    // For each column, whose line runs there.
    let mut lines: Vec<Option<EdgeEnd>> = Vec::new();
    let mut draw = |vertex: EdgeEnd| {
        let sends_to = |from: Option<EdgeEnd>, is_it: &dyn Fn(EdgeEnd) -> bool| {
            edges.iter().any(|it| Some(it.from) == from && is_it(it.to))
        };
        let is_sender = |line| sends_to(line, &|to| to == vertex);
        let goes_on = |line| sends_to(line, &|to| to > vertex);
        let ending = lines.iter().position(|&it| is_sender(it) && !goes_on(it));
        let own = ending.or(lines.iter().position(Option::is_none)).unwrap_or(lines.len());
        lines.resize(lines.len().max(own + 1), None);
        let joined = || (0..lines.len()).filter(|&at| at == own || is_sender(lines[at]));
        let (left, right) = (joined().min().unwrap_or(own), joined().max().unwrap_or(own));
        let cell = |(at, &line): (usize, &Option<EdgeEnd>)| {
            let by_side = |[first, middle, last]: [char; 3]| {
                if at == left {
                    first
                } else if at == right {
                    last
                } else {
                    middle
                }
            };
            let mark = match line {
                _ if at == own => {
                    if goes_on(Some(vertex)) {
                        '●'
                    } else {
                        '■'
                    }
                }
                _ if is_sender(line) && goes_on(line) => by_side(['├', '┼', '┤']),
                _ if is_sender(line) => by_side(['╰', '┴', '╯']),
                Some(_) => '│',
                None if (left..right).contains(&at) => '─',
                None => ' ',
            };
            [mark, if (left..right).contains(&at) { '─' } else { ' ' }]
        };
        let row: String = lines.iter().enumerate().flat_map(cell).collect();
        lines[own] = Some(vertex);
        lines.iter_mut().for_each(|line| *line = line.filter(|&it| goes_on(Some(it))));
        (vertex, row.trim_end().to_owned())
    };
    vertices.into_iter().map(&mut draw).collect()
}
