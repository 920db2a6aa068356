//! `ringleader top`.

use std::io::IsTerminal;
use std::time::Duration;

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};
use ratatui::{DefaultTerminal, Frame};
use ringleader::status::{ClusterStatus, WorkerState, named_clusters};

use crate::columns::{self, Kind};
use crate::output::Result;
use crate::ps;
use crate::text::plain;

const INTERVAL: Duration = Duration::from_millis(500);

struct View {
    name: Option<String>,
    /// The first line that is shown, and how many fit.
    top: usize,
    height: usize,
}

pub fn run(name: Option<String>) -> Result {
    if !std::io::stdout().is_terminal() {
        return Err("top needs a terminal; `ringleader ps` prints the same figures once".into());
    }
    let outcome = ratatui::try_init()
        .map_err(Into::into)
        .and_then(|it| View { name, top: 0, height: 0 }.watch(it));
    let _ = ratatui::try_restore();
    outcome
}

impl View {
    fn watch(&mut self, mut terminal: DefaultTerminal) -> Result {
        loop {
            let mut clusters = named_clusters()?;
            clusters.retain(|it| self.name.is_none() || it.name == self.name);
            terminal.draw(|frame| self.draw(frame, &clusters))?;
            let Some(Event::Key(key)) = event::poll(INTERVAL)?.then(event::read).transpose()?
            else {
                continue;
            };
            self.top = match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                    return Ok(());
                }
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Down | KeyCode::Char('j') => self.top + 1,
                KeyCode::Up | KeyCode::Char('k') => self.top.saturating_sub(1),
                KeyCode::PageDown | KeyCode::Char(' ') => self.top + self.height,
                KeyCode::PageUp => self.top.saturating_sub(self.height),
                KeyCode::Home => 0,
                KeyCode::End => usize::MAX,
                _ => self.top,
            };
        }
    }

    fn draw(&mut self, frame: &mut Frame<'_>, clusters: &[ClusterStatus]) {
        let [body, foot] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let of = |cluster| {
            columns::lines(cluster, Some(body.width.into()))
                .into_iter()
                .chain([(Kind::Plain, String::new())])
        };
        let mut lines: Vec<_> = clusters.iter().flat_map(of).collect();
        lines.pop();
        self.height = body.height.into();
        self.top = self.top.min(lines.len().saturating_sub(self.height));
        let mut shown: Vec<_> = lines.iter().skip(self.top).take(self.height).collect();
        // The titles stay in sight above their workers.
        if let Some(first) =
            shown.first_mut().filter(|it| matches!(it.0, Kind::Worker(_)) && self.height > 1)
        {
            *first =
                lines[..self.top].iter().rfind(|it| matches!(it.0, Kind::Titles)).unwrap_or(first);
        }
        let shown: Vec<_> = shown
            .into_iter()
            .map(|(kind, text)| Line::styled(text.as_str(), style_of(kind)))
            .collect();
        let waiting =
            self.name.as_ref().map(|name| format!("Waiting for a cluster named {}.", plain(name)));
        let text = match clusters {
            [] => Paragraph::new(waiting.unwrap_or(ps::NONE.into())).wrap(Wrap { trim: true }),
            _ => Paragraph::new(shown),
        };
        frame.render_widget(text, body);
        let more = format!(
            "  ↑↓ scroll ({} of {})",
            (self.top + self.height).min(lines.len()),
            lines.len()
        );
        frame.render_widget(
            format!("q quit{}", if lines.len() > self.height { &more } else { "" }).dim(),
            foot,
        );
    }
}

fn style_of(kind: &Kind) -> Style {
    match kind {
        Kind::Heading => Style::new().bold(),
        Kind::Titles => Style::new().reversed(),
        Kind::Worker(WorkerState::Running) => Style::new().green(),
        Kind::Worker(WorkerState::Silent | WorkerState::Dead) => Style::new().red(),
        Kind::Worker(WorkerState::Starting | WorkerState::Leaving) => Style::new().yellow(),
        _ => Style::new(),
    }
}
