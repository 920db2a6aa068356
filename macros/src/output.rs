//! What a task returns, and how that reaches its caller.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{
    GenericArgument, PathArguments, ReturnType, Signature, Type, TypeParamBound, parse_quote,
};

use crate::parameter::check_owned;
use crate::spelling::{self, bare, canonical, name_and_arguments};

pub fn return_type(signature: &Signature) -> Type {
    match &signature.output {
        ReturnType::Type(_, ty) if matches!(**ty, Type::Never(_)) => parse_quote!(()),
        ReturnType::Type(_, ty) => (**ty).clone(),
        ReturnType::Default => parse_quote!(()),
    }
}

/// A closure that turns a task's error into the library's.
pub fn conversion(span: Span) -> TokenStream {
    let private = quote!(::ringleader::__private);
    let convert = quote_spanned!(span=> #private::Failure(::core::option::Option::Some(__error)).into_failure());
    quote!(|__error| {
        #[allow(unused_imports)]
        use #private::{ViaBox as _, ViaSendBox as _};
        #convert
    })
}

/// `impl Iterator<Item = T>`, or a `Result` of that.
pub struct IteratorType<'a> {
    pub item: &'a Type,
    pub is_in_result: bool,
}

impl<'a> IteratorType<'a> {
    pub fn of(returned: &'a Type) -> Option<Self> {
        let in_result = name_and_arguments(returned).filter(|it| it.0.ends_with("Result"));
        let inner = in_result.as_ref().and_then(|it| it.1.first().copied());
        let Type::ImplTrait(opaque) = bare(inner.unwrap_or(returned)) else { return None };
        let item = opaque.bounds.iter().find_map(|bound| {
            let TypeParamBound::Trait(bound) = bound else { return None };
            let name = bound
                .path
                .segments
                .last()
                .filter(|it| it.ident.to_string().ends_with("Iterator"))?;
            let PathArguments::AngleBracketed(arguments) = &name.arguments else { return None };
            arguments.args.iter().find_map(|argument| match argument {
                GenericArgument::AssocType(it) if it.ident == "Item" => Some(&it.ty),
                _ => None,
            })
        })?;
        Some(Self { item, is_in_result: inner.is_some() })
    }
}

pub struct Output {
    /// The type that the caller gets.
    pub value: TokenStream,
    pub wrapper: TokenStream,
    /// Turns `__output` into a `ringleader::Result`.
    pub split: TokenStream,
    pub spelled: String,
}

impl Output {
    pub fn new(returned: &Type, is_state: bool, typed_error: bool) -> syn::Result<Self> {
        let private = quote!(::ringleader::__private);
        let is_result = match typed_error {
            true => quote!(false),
            false => quote!({
                #[allow(unused_imports)]
                use #private::NotResult as _;
                #private::Probe::<#returned>::IS_RESULT
            }),
        };
        let as_returned =
            quote_spanned!(returned.span()=> <#returned as #private::Returned<#is_result>>);
        let convert = conversion(returned.span());
        let split = quote!(#as_returned::split(__output).map_err(#convert));
        if is_state {
            return Ok(Self {
                value: quote!(()),
                wrapper: spelling::identity(),
                split,
                spelled: "()".into(),
            });
        }
        let travelling = travelling_part(returned, typed_error);
        check_owned(travelling)?;
        let wrapper = spelling::path_wrapper(travelling).unwrap_or_else(spelling::identity);
        let value = quote_spanned!(returned.span()=> #as_returned::Value);
        Ok(Self { value, wrapper, split, spelled: canonical(travelling) })
    }
}

/// The part of a return type that reaches the caller, as far as its spelling shows.
fn travelling_part(returned: &Type, typed_error: bool) -> &Type {
    match name_and_arguments(returned) {
        Some((name, arguments)) if !typed_error && !arguments.is_empty() => {
            // An alias of `Result` with another name matters only if a path is inside.
            let hides_path = spelling::path_wrapper(returned).is_none()
                && spelling::path_wrapper(arguments[0]).is_some();
            if name.ends_with("Result") || hides_path { arguments[0] } else { returned }
        }
        _ => returned,
    }
}
