//! The check for attributes that take no options.

use proc_macro2::TokenStream;

pub fn refuse_options(options: &TokenStream) -> syn::Result<()> {
    match options.is_empty() {
        true => Ok(()),
        false => Err(syn::Error::new_spanned(options, "this attribute takes no options")),
    }
}
