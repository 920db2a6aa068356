//! Slurm's short form for many hosts, in which `d05-[41-42],login` is three.

use super::login::{Parsed, expected, number};

/// How many names the ranges of one file may stand for.
const MAX_NAMES: usize = 65_536;
/// No login is longer.
const MAX_LOGIN: usize = 1024;

/// Expands the lists of one file, and keeps count of their names.
#[derive(Default)]
pub(super) struct Expander {
    names: usize,
}

impl Expander {
    /// The names of a list, in order. They are not checked.
    pub fn expand(&mut self, list: &str) -> Parsed<Vec<String>> {
        let (items, mut names) = (split_list(list), Vec::new());
        for item in &items {
            // `node1,4` is a count in the wrong place, though a resolver would take it.
            if items.len() > 1 && number::<u128>(item).is_some() {
                return expected("a host name on each side of a comma", item);
            }
            names.extend(self.expand_item(item)?);
        }
        Ok(names)
    }

    fn expand_item(&mut self, item: &str) -> Parsed<Vec<String>> {
        // Brackets at the start of a host hold an IPv6 address.
        if !item.contains('[') || item.starts_with('[') || item.contains("@[") {
            return Ok(vec![item.into()]);
        }
        // Each name takes one choice from each part.
        let (mut parts, mut rest, mut count) = (Vec::new(), item, 1);
        while let Some((text, bracketed)) = rest.split_once('[') {
            let Some((ranges, after)) = bracketed.split_once(']') else {
                return expected("a host name or address", item);
            };
            let numbers = numbers(ranges, (MAX_NAMES - self.names) / count)?;
            (rest, count) = (after, count * numbers.len());
            parts.extend([vec![text.to_owned()], numbers]);
        }
        parts.push(vec![rest.to_owned()]);
        if parts.iter().map(|choices| choices[0].len()).sum::<usize>() > MAX_LOGIN {
            return expected("a host name or address", item);
        }
        self.names += count;
        let name = |nth: usize| {
            let mut period = count;
            let choices = parts.iter().map(|choices| {
                period /= choices.len();
                choices[nth / period % choices.len()].as_str()
            });
            choices.collect()
        };
        Ok((0..count).map(name).collect())
    }
}

/// Splits at the commas that are outside brackets.
pub(super) fn split_list(list: &str) -> Vec<&str> {
    let mut is_inside = false;
    let separates = |character| {
        is_inside = character == '[' || is_inside && character != ']';
        character == ',' && !is_inside
    };
    list.split(separates).collect()
}

/// Reads `08-10,15`. The first number of a range gives the width of all.
fn numbers(ranges: &str, most: usize) -> Parsed<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, bounds) = (first.len(), number::<u64>(first).zip(number(last)));
        let Some((first, last)) = bounds.filter(|it| it.0 <= it.1 && width <= 20) else {
            return expected("a number or a rising range such as `01-16`", range);
        };
        if last - first >= (most - all.len()) as u64 {
            return Err(format!("expected at most {MAX_NAMES} hosts from the ranges of one file"));
        }
        all.extend((first..=last).map(|it| format!("{it:0width$}")));
    }
    Ok(all)
}
