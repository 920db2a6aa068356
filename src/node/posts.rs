//! Who holds which post, and what a pool of some posts can expect.

use std::collections::BTreeMap;

use crate::protocol::Post;
use crate::{Error, ErrorKind, WorkerId};

#[derive(Debug, Clone)]
pub(crate) enum Standing {
    Held(WorkerId),
    /// A replacement is coming.
    Vacant,
    /// Replacements keep failing.
    Hopeless(Error),
}

impl PartialEq for Standing {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Held(a), Self::Held(b)) => a == b,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

/// The posts that a pool is made of.
#[derive(Debug, Clone)]
pub(crate) enum Selection {
    /// All but those of pipelines.
    Shared,
    Only(Vec<Post>),
}

/// Whether a pool with no workers can expect some.
#[derive(Clone)]
pub(crate) enum Outlook {
    Hopeful,
    /// It has only the workers that it was made with.
    Fixed,
    Hopeless(Error),
}

impl Outlook {
    /// What a job gets while there are no workers.
    pub fn check(&self) -> Result<(), Error> {
        match self {
            Self::Hopeful => Ok(()),
            Self::Fixed => {
                Err(Error::new(ErrorKind::Closed, "the pool has no workers, and none coming"))
            }
            Self::Hopeless(error) => Err(error.clone()),
        }
    }
}

/// Each post's standing, and whether it is [shared](Selection::Shared).
#[derive(Default, Clone)]
pub(crate) struct Posts(pub BTreeMap<Post, (Standing, bool)>);

impl Posts {
    pub fn select<'a>(
        &'a self,
        selection: &'a Selection,
    ) -> impl Iterator<Item = (Post, &'a Standing)> + Clone {
        let is_chosen = move |post: &Post, is_shared: bool| match selection {
            Selection::Shared => is_shared,
            Selection::Only(posts) => posts.contains(post),
        };
        self.0
            .iter()
            .filter(move |(post, it)| is_chosen(post, it.1))
            .map(|(&post, it)| (post, &it.0))
    }

    /// The holders of some posts, by id, and what a pool of those posts can expect.
    pub fn staff<'a>(standings: impl Iterator<Item = &'a Standing>) -> (Vec<WorkerId>, Outlook) {
        let (mut holders, mut outlook) = (Vec::new(), Outlook::Fixed);
        for standing in standings {
            if let Standing::Held(holder) = standing {
                holders.push(*holder);
            }
            outlook = match (standing, outlook) {
                (Standing::Hopeless(error), Outlook::Fixed) => Outlook::Hopeless(error.clone()),
                (Standing::Hopeless(_), outlook) => outlook,
                _ => Outlook::Hopeful,
            };
        }
        holders.sort_unstable();
        (holders, outlook)
    }
}
