//! What a task returns, and how that reaches its caller.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{
    GenericArgument, PathArguments, ReturnType, Signature, Type, TypeParamBound, parse_quote,
    parse_quote_spanned,
};

use crate::parameter::check_owned;
use crate::spelling::{self, bare, name_and_arguments};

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

/// `impl Iterator<Item = T>` or `impl Stream<Item = T>`, or a `Result` of that.
#[derive(Clone)]
pub struct Yielder {
    pub item: Type,
    pub is_async: bool,
    pub is_in_result: bool,
    /// It is said to borrow nothing.
    pub is_detached: bool,
}

impl Yielder {
    pub fn of(returned: &Type) -> Option<Self> {
        let in_result = name_and_arguments(returned).filter(|it| it.0.ends_with("Result"));
        let inner = in_result.as_ref().and_then(|it| it.1.first().copied());
        let Type::ImplTrait(opaque) = bare(inner.unwrap_or(returned)) else { return None };
        let is_detached = opaque.bounds.iter().any(|bound| match bound {
            TypeParamBound::Lifetime(lifetime) => lifetime.ident == "static",
            TypeParamBound::PreciseCapture(captures) => captures.params.is_empty(),
            _ => false,
        });
        opaque.bounds.iter().find_map(|bound| {
            let TypeParamBound::Trait(bound) = bound else { return None };
            let last = bound.path.segments.last()?;
            let is_async = last.ident.to_string().ends_with("Stream");
            let PathArguments::AngleBracketed(arguments) = &last.arguments else { return None };
            let item = arguments.args.iter().find_map(|argument| match argument {
                GenericArgument::AssocType(it) if it.ident == "Item" => Some(it.ty.clone()),
                _ => None,
            })?;
            (is_async || last.ident.to_string().ends_with("Iterator")).then_some(Self {
                item,
                is_async,
                is_in_result: inner.is_some(),
                is_detached,
            })
        })
    }
}

/// What becomes of a task's `Err`.
#[derive(Default)]
pub enum Errors {
    /// The job fails with its text.
    #[default]
    Fail,
    /// It is part of the value.
    Typed,
    /// It is part of the value if it can be downcast to this type.
    Downcast(Box<Type>),
}

pub struct Output {
    /// The type that the caller gets.
    pub value: TokenStream,
    pub wrapper: TokenStream,
    /// Turns `__output` into a `ringleader::Result`.
    pub split: TokenStream,
    /// The type that travels, as far as its spelling shows.
    pub travelling: Type,
}

impl Output {
    /// A value that `stays` on the worker is not sent. Of a type that `is_generic`, only the spelling
    /// can tell whether it is a `Result`.
    pub fn new(
        returned: &Type,
        errors: &Errors,
        stays: bool,
        is_generic: bool,
    ) -> syn::Result<Self> {
        let private = spelling::private(Span::call_site());
        let is_result = match errors {
            Errors::Typed => quote!(false),
            Errors::Downcast(_) => quote!(true),
            Errors::Fail if is_generic => name_and_arguments(returned)
                .is_some_and(|it| it.0.ends_with("Result"))
                .into_token_stream(),
            Errors::Fail => spelling::probe(returned, "IS_RESULT"),
        };
        let as_returned =
            quote_spanned!(returned.span()=> <#returned as #private::Returned<#is_result>>);
        let convert = conversion(returned.span());
        let mut split = quote!(#as_returned::split(__output).map_err(#convert));
        let mut value = quote_spanned!(returned.span()=> #as_returned::Value);
        let mut travelling = travelling_part(returned, matches!(errors, Errors::Typed)).clone();
        if let Errors::Downcast(error) = errors {
            let downcast = quote_spanned!(error.span()=> __error.downcast::<#error>());
            split = quote! {
                #as_returned::split(__output).map(::core::result::Result::Ok).or_else(|__error| {
                    let __typed = #downcast.map(#private::Downcast::<#error>::unbox);
                    __typed.map(::core::result::Result::Err).map_err(#convert)
                })
            };
            value = quote_spanned!(error.span()=> ::core::result::Result<#value, #error>);
            travelling = parse_quote_spanned!(error.span()=> Result<#travelling, #error>);
        }
        if stays {
            (value, travelling) = (quote!(()), parse_quote!(()));
        }
        check_owned(&travelling)?;
        let wrapper = spelling::wrapper(&travelling).unwrap_or_else(spelling::identity);
        Ok(Self { value, wrapper, split, travelling })
    }
}

/// The part of a return type that reaches the caller, as far as its spelling shows.
fn travelling_part(returned: &Type, typed_error: bool) -> &Type {
    match name_and_arguments(returned) {
        Some((name, arguments)) if !typed_error && !arguments.is_empty() => {
            // An alias of `Result` with another name matters only if a path is inside.
            let hides_path =
                spelling::wrapper(returned).is_none() && spelling::wrapper(arguments[0]).is_some();
            if name.ends_with("Result") || hides_path { arguments[0] } else { returned }
        }
        _ => returned,
    }
}
