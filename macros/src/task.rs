//! `#[task]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, FnArg, GenericParam, ItemFn, Signature};

use crate::function::{Function, allowances, generic_names, listed_by_name, named_id};
use crate::options::Options;
use crate::output::{Output, return_type};
use crate::parameter::is_state_marker;
use crate::spelling::{mentions, private};

/// Removes the markers that only these macros understand.
pub fn remove_markers(signature: &mut Signature) {
    for argument in &mut signature.inputs {
        if let FnArg::Typed(typed) = argument {
            typed.attrs.retain(|attribute| !is_state_marker(attribute));
        }
    }
}

pub fn as_written(item: TokenStream) -> TokenStream {
    let Ok(mut function) = syn::parse2::<ItemFn>(item.clone()) else { return item };
    remove_markers(&mut function.sig);
    function.into_token_stream()
}

/// A task's types and constants, as its generated items declare and pass them.
struct Generics {
    declared: Vec<TokenStream>,
    /// `::<T, N>`, or nothing.
    passed: TokenStream,
    types: Vec<TokenStream>,
    bounds: Vec<TokenStream>,
}

impl Generics {
    fn of(signature: &Signature, function: &Function) -> Self {
        let (generics, names) = (&signature.generics, generic_names(signature));
        let declared = generics.params.iter().filter(|it| !matches!(it, GenericParam::Lifetime(_)));
        let types: Vec<_> = generics.type_params().map(|it| it.ident.to_token_stream()).collect();
        let own = generics.where_clause.iter().flat_map(|it| &it.predicates);
        let own = own.filter(|it| names.iter().any(|name| mentions(it, &name.to_string())));
        let bounds =
            own.map(ToTokens::to_token_stream).chain(types.iter().map(|it| quote!(#it: 'static)));
        Self {
            declared: declared.map(ToTokens::to_token_stream).collect(),
            passed: if names.is_empty() { quote!() } else { quote!(::<#(#names),*>) },
            bounds: bounds.chain(function.bounds.iter().cloned()).collect(),
            types,
        }
    }
}

pub fn expand(options: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    let options = Options::parse(options)?;
    let item_fn: ItemFn = syn::parse2(item.clone())
        .map_err(|error| Error::new(error.span(), "`#[task]` goes on a free function"))?;
    let (signature, visibility) = (&item_fn.sig, &item_fn.vis);
    let function = Function::new(signature, &options.errors, options.state)?;
    let generics = Generics::of(signature, &function);
    let Generics { declared, passed, types, bounds } = &generics;
    let (private, name) = (private(Span::call_site()), &signature.ident);
    let Function { checks, taken, output: Output { value, .. }, .. } = &function;

    let is_stage = !options.state && function.yielder.is_none();
    let item_type = function.item.as_ref().filter(|_| is_stage);
    let task_name = match &options.name {
        Some(text) => quote!(#text),
        None => quote!(::core::any::type_name_of_val(&#name #passed)),
    };
    let (glue, run, abilities) = glue(signature, &options, &function, &generics);
    let staged = item_type.map(|item| staged(item, &function, passed));
    let checkpointed = options.checkpoint.map(|_| quote!(.checkpointed()));
    let task = |id| {
        let task = function.task(&id, &task_name, &run);
        quote!(#task #abilities #staged #checkpointed)
    };
    let (listing, own_task) = if declared.is_empty() {
        (listed_by_name(&task(named_id())), quote!(&__TASK))
    } else {
        let task = task(quote!(#private::TaskId::of::<Self>()));
        let listing = quote! {
            struct __Instance<#(#declared),*>(::core::marker::PhantomData<(#(*const #types,)*)>)
            where
                #(#bounds,)*;

            impl<#(#declared),*> #private::Instance for __Instance #passed where #(#bounds,)* {
                const TASK: &'static #private::Task = &#task;
            }
        };
        (listing, quote!(#private::listed::<__Instance #passed>()))
    };

    let jobs = options.jobs.as_ref().unwrap_or(name);
    let type_doc = format!(" Makes jobs for the task `{name}`.");
    let job_doc = format!(" A call of `{name}` that a worker can make.");
    let stage_doc = format!(" A stage of a pipeline that calls `{name}` on each item.");
    let (job_type, job) = function.job(&own_task);
    let stage = match item_type {
        Some(item) => {
            let Function { markers, output: Output { wrapper, .. }, .. } = &function;
            quote! {
                #[doc = #stage_doc]
                #visibility fn stage<#(#declared),*>() -> ::ringleader::Stage<#item, #value>
                where
                    #(#bounds,)*
                {
                    #private::stage::<#item, #value, #wrapper>(#own_task, |__item, __payload| {
                        #private::encode::<#markers>((__item, ()), __payload)
                    })
                }
            }
        }
        None => quote! {
            #[doc(hidden)]
            #visibility fn stage<I, O>() -> ::ringleader::Stage<I, O>
            where
                for<'never> &'never Self: #private::TakesOneItem,
            {
                ::core::unreachable!()
            }
        },
    };
    let (original, allowances) = (as_written(item), allowances());
    Ok(quote! {
        #original

        #[doc = #type_doc]
        #[allow(non_camel_case_types, dead_code)]
        #[derive(Debug)]
        #visibility struct #jobs {}

        #allowances
        const _: () = {
            #(#checks)*
            #glue
            #listing

            #[allow(dead_code)]
            impl #jobs {
                #[doc = #job_doc]
                #[inline]
                #visibility fn job<'job, #(#declared),*>(#(#taken),*) -> ::ringleader::#job_type<'job, #value>
                where
                    #(#bounds,)*
                {
                    #job
                }

                #stage
            }
        };
    })
}

/// The functions that call the task, its `Run`, and the calls that add what else it can do.
fn glue(
    signature: &Signature,
    options: &Options,
    function: &Function,
    Generics { declared, passed, bounds, .. }: &Generics,
) -> (TokenStream, TokenStream, TokenStream) {
    let (private, name, arguments) =
        (private(Span::call_site()), &signature.ident, &function.arguments);
    let keep = match options.checkpoint {
        Some(_) => {
            let span = return_type(signature).span();
            Some(quote_spanned!(span=> .map(::ringleader::__private::keep_checkpointed)))
        }
        None => options.state.then(|| quote!(.map(#private::keep))),
    };
    let body = function.body(&quote!(#name #passed (#(#arguments),*)), keep);
    let (value, reply) = (&function.output.value, function.reply());
    let payload = quote!(::core::mem::take(__payload));
    let suspending = |first: TokenStream, future: &TokenStream| {
        quote!(.suspending(|__payload, _| {
            #first
            let __future = #private::reply_later::<#reply>(#future);
            ::core::result::Result::Ok(::core::option::Option::Some(::std::boxed::Box::pin(__future)))
        }))
    };
    if function.yielder.is_some() {
        let glue = quote! {
            async fn __future<#(#declared),*>(
                mut __payload: #private::Payload,
                mut __outlet: #private::Outlet<'_>,
            ) -> ::ringleader::Result<()> where #(#bounds,)* #body
        };
        let future = function.on_runtime(quote!(__future #passed (#payload, __outlet)));
        let suspending =
            suspending(quote!(let __outlet = #private::Outlet::to_reader(__payload)?;), &future);
        let abilities = quote!(#suspending.streaming(|__payload, __sink| {
            let __outlet = #private::Outlet::to_graph(__sink);
            #private::block_on(#future)
        }));
        return (glue, quote!(#private::refuse_call), abilities);
    }
    let (mut glue, mut body, mut abilities) = (quote!(), body, quote!());
    if function.is_async {
        glue = quote! {
            async fn __future<#(#declared),*>(mut __payload: #private::Payload) -> ::ringleader::Result<#value>
            where #(#bounds,)* #body
        };
        let future = function.on_runtime(quote!(__future #passed (#payload)));
        (body, abilities) =
            (quote!({ #private::block_on(#future) }), suspending(quote!(), &future));
    }
    glue.extend(quote! {
        #[inline(always)]
        fn __call<#(#declared),*>(__payload: &mut #private::Payload) -> ::ringleader::Result<#value>
        where #(#bounds,)* #body
    });
    let run = quote!(|__payload, __reply| #private::reply::<#reply>(__call #passed (__payload)?, __reply));
    (glue, run, abilities)
}

/// The call that lets a task of one `item` be a stage.
fn staged(item: &syn::Type, function: &Function, passed: &TokenStream) -> TokenStream {
    let (private, Output { value, wrapper, .. }) = (private(Span::call_site()), &function.output);
    quote!(.staged(
        |__payload, __results| {
            #[allow(unused_imports)]
            use #private::NoParts as _;
            let __split = #private::Parts::<#value>::SPLIT;
            #private::run_item::<#value, #wrapper>(__split, || __call #passed (__payload), __results)
        },
        {
            #[allow(unused_imports)]
            use #private::NoParts as _;
            #private::Parts::<#item>::GATHER
        },
    ))
}
