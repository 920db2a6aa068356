//! `#[actor]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Error, FnArg, Ident, ImplItem, ImplItemFn, ItemImpl, Meta, Type};

use crate::function::{Function, allowances, generic_names, listed_by_name, named_id};
use crate::options::{Options, refuse_options};
use crate::output::return_type;
use crate::spelling::{bare, name_and_arguments, private};
use crate::task::remove_markers;

fn is_options(attribute: &Attribute) -> bool {
    attribute.path().segments.last().is_some_and(|it| it.ident == "task")
}

/// The item without the markers that only this macro understands.
pub fn as_written(item: TokenStream) -> TokenStream {
    let Ok(mut block) = syn::parse2::<ItemImpl>(item.clone()) else { return item };
    for item in &mut block.items {
        if let ImplItem::Fn(function) = item {
            function.attrs.retain(|attribute| !is_options(attribute));
            remove_markers(&mut function.sig);
        }
    }
    block.into_token_stream()
}

/// Spells out `Self`, which means the handle in the generated code.
struct Unself<'a>(&'a Type);

impl VisitMut for Unself<'_> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::Path(path) if path.qself.is_none() && path.path.is_ident("Self") => {
                *ty = self.0.clone()
            }
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}

struct Actor<'a> {
    ty: &'a Type,
    name: String,
    handle: Ident,
}

pub fn expand(options: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    refuse_options(&options)?;
    let misplaced = |span| Error::new(span, "`#[actor]` goes on a type's own `impl` block");
    let block: ItemImpl = syn::parse2(item.clone()).map_err(|error| misplaced(error.span()))?;
    if let Some((_, _, word)) = &block.trait_ {
        return Err(misplaced(word.span));
    } else if !block.generics.params.is_empty() {
        let advice = "an actor cannot be generic: write a type around each concrete one";
        return Err(Error::new_spanned(&block.generics, advice));
    }
    let (name, _) =
        name_and_arguments(&block.self_ty).ok_or_else(|| misplaced(block.impl_token.span))?;
    let handle = format_ident!("{}Actor", name.trim_start_matches("r#"));
    let actor = Actor { ty: &block.self_ty, name, handle };
    let functions = block.items.iter().filter_map(|item| match item {
        ImplItem::Fn(function)
            if function.sig.receiver().is_some() || actor.is_made_by(function) =>
        {
            Some(function)
        }
        _ => None,
    });
    let functions: Vec<_> = functions.collect();
    if functions.iter().all(|it| it.sig.receiver().is_some()) {
        let advice = "an actor needs a constructor here: a function that returns `Self`, or a `Result` of it";
        return Err(Error::new_spanned(&block.self_ty, advice));
    }
    let methods =
        functions.into_iter().map(|it| actor.method(it)).collect::<syn::Result<Vec<_>>>()?;

    let (original, private, handle) = (as_written(item), private(Span::call_site()), &actor.handle);
    let doc = format!(" A handle on a `{}` that lives on a worker.", actor.name);
    Ok(quote! {
        #original

        #[doc = #doc]
        #[::ringleader::data]
        #[derive(Clone, Debug)]
        pub struct #handle(#private::ActorHandle);

        impl ::ringleader::Actor for #handle {
            #[inline(always)]
            fn __handle(&self) -> &#private::ActorHandle {
                &self.0
            }

            fn __new(handle: #private::ActorHandle) -> Self {
                Self(handle)
            }
        }

        #(#methods)*
    })
}

impl Actor<'_> {
    fn is_made_by(&self, function: &ImplItemFn) -> bool {
        let is_it = |ty: &Type| {
            name_and_arguments(ty).is_some_and(|it| it.0 == "Self" || it.0 == self.name)
        };
        let returned = return_type(&function.sig);
        let in_result = name_and_arguments(&returned).filter(|it| it.0.ends_with("Result"));
        is_it(in_result.and_then(|it| it.1.first().copied()).unwrap_or(&returned))
    }

    /// The task of a constructor or a method, and the handle's function for it.
    fn method(&self, method: &ImplItemFn) -> syn::Result<TokenStream> {
        let (Self { ty, handle, .. }, mut signature) = (self, method.sig.clone());
        let (private, name, visibility) =
            (private(Span::call_site()), &method.sig.ident, &method.vis);
        let is_constructor = check_receiver(method)?;
        signature.inputs =
            signature.inputs.into_iter().filter(|it| matches!(it, FnArg::Typed(_))).collect();
        Unself(ty).visit_signature_mut(&mut signature);
        let mut function = Function::new(&signature, &options_of(method)?.errors, is_constructor)?;
        let key = quote!(#private::Owned<u64, ::ringleader::rkyv::with::Identity>);
        function.prepend(&key, &quote!(&__key), quote!(_));

        let (glue, start) = self.glue(name, &function, is_constructor);
        let task_name = quote!(::core::any::type_name_of_val(&<#ty>::#name));
        let task = function.task(&named_id(), &task_name, &quote!(#private::refuse_call));
        let listing = listed_by_name(&quote!(#task.suspending(#start).method()));
        let Function { checks, taken, output, .. } = &function;
        let (value, (_, job)) = (&output.value, function.job(&quote!(&__TASK)));
        let (receiver, returned, body) = match (is_constructor, &function.yielder) {
            (true, _) => {
                (None, quote!(NewActor<'job, Self>), quote!(#private::new_actor(move |__key| #job)))
            }
            (false, yielder) => {
                let (returned, make) = match yielder {
                    Some(_) => (quote!(Streamed<#value>), quote!(stream_method)),
                    None => (quote!(MethodCall<'job, #value>), quote!(method_call)),
                };
                let body = quote! {
                    let __key = self.0.key();
                    #private::#make(&self.0, #job)
                };
                (Some(quote!(&self,)), returned, body)
            }
        };
        let kept = |word| method.attrs.iter().filter(move |it| it.path().is_ident(word));
        let (conditions, docs, allowances) = (kept("cfg"), kept("doc"), allowances());
        Ok(quote! {
            #(#conditions)*
            #allowances
            const _: () = {
                #(#checks)*
                #glue
                #listing

                #[allow(dead_code, clippy::new_ret_no_self, clippy::extra_unused_lifetimes)]
                impl #handle {
                    #(#docs)*
                    #[inline(always)]
                    #visibility fn #name<'job>(#receiver #(#taken),*) -> ::ringleader::#returned {
                        #body
                    }
                }
            };
        })
    }

    /// The function that calls the method, and its `Start`.
    fn glue(
        &self,
        name: &Ident,
        function: &Function,
        is_constructor: bool,
    ) -> (TokenStream, TokenStream) {
        let (private, ty) = (private(Span::call_site()), self.ty);
        let Function { arguments, markers, yielder, output, .. } = function;
        let (call, then) = match yielder {
            _ if is_constructor => (
                quote!(<#ty>::#name(#(#arguments),*)),
                Some(quote!(.map(|__value| __actor.set(__value)))),
            ),
            _ => (
                quote!(<#ty>::#name(__actor.get::<#ty>()?, #(#arguments),*)),
                // Other methods need not wait for a stream that does not borrow the actor.
                yielder
                    .as_ref()
                    .filter(|it| it.is_detached)
                    .map(|_| quote!(::core::mem::drop(__actor);)),
            ),
        };
        let (body, value, reply) = (function.body(&call, then), &output.value, function.reply());
        if !function.suspends() {
            let glue = quote! {
                #[inline(always)]
                fn __call(
                    __actor: &mut #private::ActorLoan,
                    __payload: &mut #private::Payload,
                ) -> ::ringleader::Result<#value> #body
            };
            let start = quote! {
                |__payload, __reply| #private::start_method::<#markers>(__payload, __reply, |__actor, __payload, __reply| {
                    #private::reply::<#reply>(__call(__actor, __payload)?, __reply)
                })
            };
            return (glue, start);
        }
        let (outlet, first, value) = match yielder {
            Some(_) => (
                Some(quote!(__outlet)),
                quote!(let __outlet = #private::Outlet::to_reader(__payload)?;),
                quote!(()),
            ),
            None => (None, quote!(), value.clone()),
        };
        let parameter = outlet.as_ref().map(|it| quote!(mut #it: #private::Outlet<'_>));
        let glue = quote! {
            async fn __future(
                mut __actor: #private::ActorLoan,
                mut __payload: #private::Payload,
                #parameter
            ) -> ::ringleader::Result<#value> #body
        };
        let future = function.on_runtime(quote!(__future(__actor, __payload, #outlet)));
        let start = quote! {
            |__payload, _| {
                #first
                #private::start_async_method::<#markers, _>(__payload, move |__actor, __payload| {
                    #private::reply_later::<#reply>(#future)
                })
            }
        };
        (glue, start)
    }
}

/// Returns whether it is a constructor.
fn check_receiver(method: &ImplItemFn) -> syn::Result<bool> {
    if let Some(generic) = generic_names(&method.sig).first() {
        let advice = "an actor's method cannot be generic; one that is only a helper goes in another `impl` block";
        return Err(Error::new_spanned(generic, advice));
    }
    match method.sig.receiver() {
        Some(receiver) if !matches!(bare(&receiver.ty), Type::Reference(_)) => {
            let advice =
                "an actor lives until its last handle is dropped: take `&self` or `&mut self`";
            Err(Error::new_spanned(receiver, advice))
        }
        receiver => Ok(receiver.is_none()),
    }
}

/// Those of a `#[task(..)]` on the method.
fn options_of(method: &ImplItemFn) -> syn::Result<Options> {
    let Some(attribute) = method.attrs.iter().find(|it| is_options(it)) else {
        return Ok(Options::default());
    };
    let options = match &attribute.meta {
        Meta::List(list) => Options::parse(list.tokens.clone())?,
        _ => Options::default(),
    };
    if options.state
        || options.jobs.is_some()
        || options.name.is_some()
        || method.sig.receiver().is_none()
    {
        return Err(Error::new_spanned(
            attribute,
            "only a method takes an option, and only `typed_error`",
        ));
    }
    Ok(options)
}
