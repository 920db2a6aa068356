//! Constants that fail to compile for a type that cannot travel, so that its other uses say nothing.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::Type;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};

use crate::spelling::{name_and_arguments, private, probe};

pub struct Checks {
    /// What the names of the constants begin with.
    prefix: String,
    pub constants: Vec<TokenStream>,
}

/// The types that are spelled `Buffer<_>` or `BufferMut<_>`.
#[derive(Default)]
struct Buffers<'a>(Vec<&'a Type>);

impl<'a> Visit<'a> for Buffers<'a> {
    fn visit_type(&mut self, ty: &'a Type) {
        match name_and_arguments(ty) {
            Some((name, arguments))
                if matches!(&*name, "Buffer" | "BufferMut") && arguments.len() == 1 =>
            {
                self.0.push(ty);
            }
            _ => visit::visit_type(self, ty),
        }
    }
}

impl Checks {
    pub fn new(prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), constants: Vec::new() }
    }

    /// Adds a constant whose value is `check`, and returns `ty` as named once that has compiled.
    fn add(&mut self, span: Span, check: TokenStream, ty: &TokenStream) -> TokenStream {
        let name = format_ident!("{}_{}", self.prefix, self.constants.len());
        self.constants.push(quote! {
            #[allow(non_upper_case_globals, deprecated, clippy::type_complexity)]
            const #name: bool = #check;
        });
        quote_spanned!(span=> ::ringleader::__private::After<#ty, { #name }>)
    }

    /// Checks the buffers in `spelled`, and then calls the function `check` with the type arguments
    /// that `arguments` makes of `ty`. Returns `ty` as named once all that has compiled.
    pub fn check(
        &mut self,
        (spelled, mut ty): (&Type, TokenStream),
        check: &str,
        arguments: impl FnOnce(&TokenStream) -> TokenStream,
    ) -> TokenStream {
        let (span, mut buffers) = (spelled.span(), Buffers::default());
        buffers.visit_type(spelled);
        for buffer in buffers.0 {
            // The user may have a type of that name too.
            let (private, is_buffer) = (private(buffer.span()), probe(buffer, "IS_BUFFER"));
            let element =
                quote_spanned!(buffer.span()=> <#buffer as #private::Holds<#is_buffer>>::Type);
            let check = quote_spanned!(buffer.span()=> #private::is_element::<#element>());
            ty = self.add(span, check, &ty);
        }
        let (check, arguments) = (format_ident!("{check}", span = span), arguments(&ty));
        self.add(span, quote_spanned!(span=> ::ringleader::__private::#check::<#arguments>()), &ty)
    }
}
