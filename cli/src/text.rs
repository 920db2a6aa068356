//! Fits text that came from elsewhere into a terminal.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Control characters, and those that reorder text, are written out.
pub fn plain(text: &str) -> String {
    let is_hidden = |it: char| {
        it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|it| if is_hidden(it) { it.escape_default().to_string() } else { it.into() })
        .collect()
}

/// A name keeps its end, where a task's own name is.
pub fn fit(text: &str, width: usize, is_name: bool) -> String {
    let mut room = width.saturating_sub(1);
    let fits = |&(_, it): &(usize, char)| {
        room.checked_sub(it.width().unwrap_or(0)).map(|left| room = left).is_some()
    };
    let start = text.char_indices().rev().take_while(fits).last().map_or(text.len(), |it| it.0);
    let text = if text.width() > width { format!("…{}", &text[start..]) } else { text.into() };
    let padding = " ".repeat(width.saturating_sub(text.width()));
    if is_name { text + &padding } else { padding + &text }
}
