//! The options of the attributes.

use proc_macro2::{Span, TokenStream};
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, Ident, LitStr, Token};

use crate::output::Errors;

pub fn refuse_options(options: &TokenStream) -> syn::Result<()> {
    match options.is_empty() {
        true => Ok(()),
        false => Err(Error::new_spanned(options, "this attribute takes no options")),
    }
}

/// Those of `#[task]`.
#[derive(Default)]
pub struct Options {
    pub errors: Errors,
    pub state: bool,
    pub checkpoint: Option<Span>,
    pub jobs: Option<Ident>,
    pub name: Option<LitStr>,
}

impl Options {
    pub fn parse(tokens: TokenStream) -> syn::Result<Self> {
        let mut options = Self::default();
        let parser = syn::meta::parser(|option| {
            match option.path.get_ident().map(Ident::to_string).as_deref() {
                Some("typed_error") if option.input.peek(Token![=]) => {
                    options.errors = Errors::Downcast(option.value()?.parse()?);
                }
                Some("typed_error") => options.errors = Errors::Typed,
                Some("state") => options.state = true,
                Some("checkpoint") => options.checkpoint = Some(option.path.span()),
                Some("jobs") => options.jobs = Some(option.value()?.parse()?),
                Some("name") => options.name = Some(option.value()?.parse()?),
                _ => {
                    return Err(option
                        .error("expected `typed_error`, `state`, `checkpoint`, `jobs = ..` or `name = \"..\"`"));
                }
            }
            match options.state && !matches!(options.errors, Errors::Fail) {
                true => Err(option.error("`state` and `typed_error` cannot be combined")),
                false => Ok(()),
            }
        });
        parser.parse2(tokens)?;
        match options.checkpoint.filter(|_| !options.state) {
            Some(span) => Err(Error::new(span, "only state is saved: write `state, checkpoint`")),
            None => Ok(options),
        }
    }
}
