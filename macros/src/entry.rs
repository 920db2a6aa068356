//! `#[main]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, ItemFn, parse_quote};

pub fn expand(options: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    crate::options::refuse_options(&options)?;
    let mut function: ItemFn = syn::parse2(item)?;
    let Some(asyncness) = function.sig.asyncness else {
        function.block.stmts.insert(0, parse_quote!(::ringleader::init();));
        return Ok(quote!(#function));
    };
    if function.attrs.iter().all(|attribute| attribute.path().is_ident("doc")) {
        let advice = "an async `main` needs a runtime: add `#[tokio::main]` or the like";
        return Err(Error::new_spanned(asyncness, advice));
    }
    // The runtime's attribute goes on an inner function, so that a worker starts no runtime.
    let (visibility, name, output) = (&function.vis, &function.sig.ident, &function.sig.output);
    Ok(quote! {
        #visibility fn #name() #output {
            ::ringleader::init();
            #function
            #name()
        }
    })
}
