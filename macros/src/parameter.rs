//! Sorts a task's parameters by how they travel.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Attribute, Error, FnArg, Ident, Type, TypeReference};

use crate::spelling::{self, bare, name_and_arguments};

pub enum Parameter<'a> {
    Owned(&'a Type),
    /// A reference to this `str`, `Path` or slice.
    Borrowed(&'a Type),
    /// A reference to the archive of this type.
    InPlace(&'a Type),
    Context,
    /// A reference to the thread's state.
    State(&'a TypeReference),
}

pub fn is_state_marker(attribute: &Attribute) -> bool {
    attribute.path().is_ident("state")
}

impl<'a> Parameter<'a> {
    pub fn parse(argument: &'a FnArg) -> syn::Result<Self> {
        let FnArg::Typed(typed) = argument else {
            let advice = "a task is a free function: take the value as an ordinary parameter, or put `#[actor]` on the `impl`";
            return Err(Error::new_spanned(argument, advice));
        };
        match (bare(&typed.ty), typed.attrs.iter().any(is_state_marker)) {
            (Type::Reference(reference), true) => Ok(Self::State(reference)),
            (ty, true) => {
                Err(Error::new_spanned(ty, "state stays on the worker: take `&T` or `&mut T`"))
            }
            (Type::Reference(reference), false) => Self::parse_reference(reference),
            (ty, false) => check_owned(ty).map(|()| Self::Owned(ty)),
        }
    }

    fn parse_reference(reference: &'a TypeReference) -> syn::Result<Self> {
        let refuse = |advice: &str| Err(Error::new_spanned(reference, advice));
        if reference.mutability.is_some() {
            return refuse(
                "a task cannot change its caller's memory: take a `BufferMut<T>` or an owned value \
                 and return it, or mark the parameter `#[state]`",
            );
        }
        if reference.lifetime.as_ref().is_some_and(|lifetime| lifetime.ident == "static") {
            return refuse("a task's borrows end with the job: leave out `'static`");
        }
        let target = bare(&reference.elem);
        if let Type::Slice(slice) = target {
            return check_owned(&slice.elem).map(|()| Self::Borrowed(target));
        }
        let (name, arguments) = name_and_arguments(target).unwrap_or_default();
        match (name.as_str(), arguments.as_slice()) {
            ("str" | "Path", []) => Ok(Self::Borrowed(target)),
            ("Context", []) => Ok(Self::Context),
            ("Archived", [ty]) => check_owned(ty).map(|()| Self::InPlace(ty)),
            ("String", _) => refuse("take `&str`, or `String` by value"),
            ("PathBuf", _) => refuse("take `&Path`, or `PathBuf` by value"),
            ("Vec", _) => {
                refuse("take a slice of numbers, `&Archived<Vec<T>>`, or `Vec<T>` by value")
            }
            ("Buffer" | "BufferMut", _) => {
                refuse("take the buffer by value: only its handle travels")
            }
            ("Shared", _) => refuse("take the `Shared` by value: only its handle travels"),
            ("HashMap" | "BTreeMap" | "HashSet" | "BTreeSet", _) => refuse(&format!(
                "a task cannot borrow a `{name}`: take a `Shared<{name}<..>>`, which is written once for \
                 all jobs; by value or as `&Archived<_>`, all of it is encoded again for every job"
            )),
            _ => refuse(
                "a task cannot borrow this: take it by value, take a `Shared<T>` if many jobs read it, \
                 take `&Archived<T>` to read it in place, or mark the parameter `#[state]`",
            ),
        }
    }

    /// How it travels, if it does. Errors about that are shown at `span`.
    pub fn passage(&self, name: &Ident, span: Span) -> Option<Passage> {
        let private = quote_spanned!(span=> ::ringleader::__private);
        let (marker, bound, taken, lent) = match *self {
            Self::Owned(ty) => {
                let wrapper = spelling::wrapper(ty).unwrap_or_else(spelling::identity);
                (
                    quote_spanned!(span=> #private::Owned<#ty, #wrapper>),
                    quote_spanned!(span=> #ty: ::ringleader::Travels<#wrapper> + ::core::marker::Send),
                    quote!(#ty),
                    quote!(&#name),
                )
            }
            Self::Borrowed(ty) => (
                quote_spanned!(span=> #private::Borrowed<#ty>),
                quote_spanned!(span=> #ty: #private::Flat),
                quote!(impl ::core::convert::AsRef<#ty> + ::core::marker::Send + 'job),
                quote!(::core::convert::AsRef::<#ty>::as_ref(&#name)),
            ),
            Self::InPlace(ty) => (
                quote_spanned!(span=> #private::InPlace<#ty>),
                quote_spanned!(span=> #ty: #private::Borrowable),
                quote!(impl ::core::borrow::Borrow<#ty> + ::core::marker::Send + 'job),
                quote!(::core::borrow::Borrow::<#ty>::borrow(&#name)),
            ),
            Self::Context | Self::State(_) => return None,
        };
        Some(Passage { marker, bound, taken, lent })
    }

    /// The type of the items of a stage that has only this parameter.
    pub fn item_type(&self) -> Option<&'a Type> {
        match *self {
            Self::Owned(ty) | Self::InPlace(ty) => Some(ty),
            _ => None,
        }
    }

    /// The expression that the function is called with.
    pub fn argument(&self, name: &Ident) -> TokenStream {
        match self {
            Self::Context => quote!(&::ringleader::Context::current()),
            Self::State(TypeReference { elem: ty, mutability: None, .. }) => {
                quote_spanned!(ty.span()=> &*::ringleader::__private::share::<#ty>()?)
            }
            Self::State(TypeReference { elem: ty, .. }) => {
                quote_spanned!(ty.span()=> ::ringleader::__private::Loan::<#ty>::new()?.get())
            }
            _ => quote!(#name),
        }
    }
}

pub struct Passage {
    /// The library's type for this way of travelling.
    pub marker: TokenStream,
    /// What a generic type must be for that.
    pub bound: TokenStream,
    /// The type that `job` takes.
    pub taken: TokenStream,
    /// What the encoder is given.
    pub lent: TokenStream,
}

/// Refuses what can be seen not to travel. The compiler checks the rest.
pub fn check_owned(ty: &Type) -> syn::Result<()> {
    let advice = |token: &TokenTree| match token.to_string().as_str() {
        "&" | "'" => {
            Some("a reference cannot travel inside a value or as a result: use an owned type")
        }
        "impl" | "dyn" => Some("the worker must know this type: name a concrete one"),
        _ => None,
    };
    match spelling::find(ty, &|token| advice(token).is_some()).as_ref().and_then(advice) {
        Some(advice) => Err(Error::new_spanned(ty, advice)),
        None => Ok(()),
    }
}
