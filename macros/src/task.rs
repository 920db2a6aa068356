//! `#[task]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, FnArg, Ident, ItemFn, LitStr, Pat, Signature};

use crate::output::{IteratorType, Output, conversion, return_type};
use crate::parameter::{Parameter, is_state_marker};
use crate::spelling::canonical;

#[derive(Default)]
struct Options {
    typed_error: bool,
    state: bool,
    checkpoint: Option<Span>,
    jobs: Option<Ident>,
    name: Option<LitStr>,
}

impl Options {
    fn parse(tokens: TokenStream) -> syn::Result<Self> {
        let mut options = Self::default();
        let parser = syn::meta::parser(|option| {
            match option.path.get_ident().map(Ident::to_string).as_deref() {
                Some("typed_error") => options.typed_error = true,
                Some("state") => options.state = true,
                Some("checkpoint") => options.checkpoint = Some(option.path.span()),
                Some("jobs") => options.jobs = Some(option.value()?.parse()?),
                Some("name") => options.name = Some(option.value()?.parse()?),
                _ => {
                    return Err(option
                        .error("expected `typed_error`, `state`, `checkpoint`, `jobs = ..` or `name = \"..\"`"));
                }
            }
            match options.state && options.typed_error {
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

/// The item without the markers that only this macro understands.
pub fn as_written(item: TokenStream) -> TokenStream {
    let Ok(mut function) = syn::parse2::<ItemFn>(item.clone()) else { return item };
    for argument in &mut function.sig.inputs {
        if let FnArg::Typed(typed) = argument {
            typed.attrs.retain(|attribute| !is_state_marker(attribute));
        }
    }
    function.into_token_stream()
}

pub fn expand(options: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    let options = Options::parse(options)?;
    let function: ItemFn = syn::parse2(item.clone())
        .map_err(|error| Error::new(error.span(), "`#[task]` goes on a free function"))?;
    let signature = &function.sig;
    check_signature(signature)?;
    let parameters =
        signature.inputs.iter().map(Parameter::parse).collect::<syn::Result<Vec<_>>>()?;
    let returned = return_type(signature);
    let iterator = IteratorType::of(&returned).filter(|_| !options.state);
    let Output { value, wrapper, split, spelled } = Output::new(
        iterator.as_ref().map_or(&returned, |it| it.item),
        options.state,
        options.typed_error,
    )?;

    let private = quote!(::ringleader::__private);
    let (name, visibility) = (&signature.ident, &function.vis);
    let names = signature.inputs.iter().enumerate().map(|(at, it)| variable_for(at, it, name));
    let (mut markers, mut lent, mut pattern) = (quote!(()), quote!(()), quote!(()));
    let (mut taken, mut arguments, mut travelling) = (Vec::new(), Vec::new(), Vec::new());
    let (mut checks, mut items) = (Vec::new(), Vec::new());
    for ((parameter, variable), input) in parameters.iter().zip(names).zip(&signature.inputs).rev()
    {
        arguments.insert(0, parameter.argument(&variable));
        let FnArg::Typed(input) = input else { continue };
        let Some(passage) = parameter.passage(&variable, input.ty.span()) else { continue };
        let (marker, ty, source) = (passage.marker, passage.taken, passage.lent);
        checks.insert(
            0,
            quote_spanned!(input.ty.span()=> ::ringleader::__private::check::<#marker>();),
        );
        markers = quote!((#marker, #markers));
        lent = quote!((#source, #lent));
        pattern = quote!((#variable, #pattern));
        taken.insert(0, quote!(#variable: #ty));
        travelling.insert(0, &input.ty);
        items.push(parameter.item_type());
    }
    let spelled = if iterator.is_some() { format!("Iterator<{spelled}>") } else { spelled };
    let wire_signature = format!("{} -> {spelled}", canonical(quote!((#(#travelling),*))));

    let task_name = match &options.name {
        Some(text) => quote!(#text),
        None => quote!(::core::any::type_name_of_val(&#name)),
    };
    let keep = match options.checkpoint {
        Some(_) => {
            Some(quote_spanned!(returned.span()=> .map(::ringleader::__private::keep_checkpointed)))
        }
        None => options.state.then(|| quote!(.map(#private::keep))),
    };
    let checkpointed = options.checkpoint.map(|_| quote!(.checkpointed()));
    let jobs = options.jobs.as_ref().unwrap_or(name);
    let (type_doc, job_doc) = (
        format!(" Makes jobs for the task `{name}`."),
        format!(" A call of `{name}` that a worker can make."),
    );
    let can_be_stage = !options.state && iterator.is_none();
    let item_type = items.pop().flatten().filter(|_| items.is_empty() && can_be_stage);
    let staged = item_type.map(|item| {
        quote!(.staged(
            |__payload, __results| {
                #[allow(unused_imports)]
                use #private::NoParts as _;
                #private::run_item::<#value, #wrapper>(#private::Parts::<#value>::SPLIT, || __call(__payload), __results)
            },
            {
                #[allow(unused_imports)]
                use #private::NoParts as _;
                #private::Parts::<#item>::GATHER
            },
        ))
    });
    let changes_state = parameters.iter().filter_map(|it| match it {
        Parameter::State(reference) => Some(reference.mutability.is_some()),
        _ => None,
    });
    let stateful = changes_state.max().map(|changes| quote!(.stateful(#changes)));
    let call = quote!(#name(#(#arguments),*));
    let (glue, run, job_type, make_job) = match &iterator {
        None => (
            quote! {
                #[inline(always)]
                fn __call(__payload: &mut #private::Payload) -> ::ringleader::Result<#value> {
                    #private::with_arguments::<#markers, _>(__payload, |#pattern| {
                        let __output = #call;
                        #split #keep
                    })
                }
            },
            quote!(|__payload, __reply| #private::reply::<#value, #wrapper>(__call(__payload)?, __reply)),
            quote!(Job),
            quote!(job),
        ),
        Some(iterator) => {
            let convert = conversion(returned.span());
            let unwrap = iterator.is_in_result.then(|| quote!(.map_err(#convert)?));
            let glue = quote! {
                fn __stream(
                    __payload: &mut #private::Payload,
                    __sink: &mut dyn #private::ItemSink,
                ) -> ::ringleader::Result<()> {
                    #private::with_arguments::<#markers, _>(__payload, |#pattern| {
                        #private::run_source::<_, #value, #wrapper>(#call #unwrap, |__output| #split, __sink);
                        ::core::result::Result::Ok(())
                    })
                }
            };
            (glue, quote!(#private::refuse_call), quote!(StreamingJob), quote!(streaming_job))
        }
    };
    let streaming = iterator.as_ref().map(|_| quote!(.streaming(__stream)));
    let stage_doc = format!(" A stage of a pipeline that calls `{name}` on each item.");
    let stage = item_type.map(|item| {
        quote! {
            #[doc = #stage_doc]
            #[allow(dead_code)]
            #visibility fn stage() -> ::ringleader::Stage<#item, #value> {
                #private::stage::<#item, #value, #wrapper>(&__TASK, |__item, __payload| {
                    #private::encode::<#markers>((__item, ()), __payload)
                })
            }
        }
    });
    let original = as_written(item);
    Ok(quote! {
        #original

        #[doc = #type_doc]
        #[allow(non_camel_case_types, dead_code)]
        #[derive(Debug)]
        #visibility struct #jobs {}

        #[allow(clippy::too_many_arguments, clippy::type_complexity, deprecated, unreachable_code, clippy::diverging_sub_expression)]
        const _: () = {
            #(#checks)*
            #glue
            static __TASK: #private::Task = #private::Task::new(
                || #task_name,
                (::core::file!(), ::core::line!(), ::core::column!()),
                #wire_signature,
                #run,
            )#staged #streaming #stateful #checkpointed;
            ::ringleader::__link!(TASKS, &__TASK);

            impl #jobs {
                #[doc = #job_doc]
                #[allow(dead_code)]
                #[inline]
                #visibility fn job<'job>(#(#taken),*) -> ::ringleader::#job_type<'job, #value> {
                    #private::#make_job::<#value, #wrapper>(&__TASK, move |__payload| {
                        #private::encode::<#markers>(#lent, __payload)
                    })
                }

                #stage
            }
        };
    })
}

fn check_signature(signature: &Signature) -> syn::Result<()> {
    let refuse = |tokens: &dyn ToTokens, advice| Err(Error::new_spanned(tokens, advice));
    if let Some(word) = &signature.asyncness {
        return refuse(word, "a task cannot be async: block on the future inside it");
    }
    if let Some(word) = &signature.unsafety {
        return refuse(word, "a task cannot be unsafe: call the unsafe function from a safe one");
    }
    match signature.generics.params.iter().find(|it| !matches!(it, syn::GenericParam::Lifetime(_)))
    {
        Some(generic) => {
            refuse(generic, "a task cannot be generic: write one for each concrete type")
        }
        None => Ok(()),
    }
}

/// The parameter's own name where it has a usable one, so that `job` reads well in an editor.
fn variable_for(at: usize, argument: &FnArg, function: &Ident) -> Ident {
    if let FnArg::Typed(typed) = argument
        && let Pat::Ident(pattern) = &*typed.pat
        && pattern.ident != *function
    {
        let mut name = pattern.ident.clone();
        name.set_span(Span::call_site());
        return name;
    }
    format_ident!("__argument_{at}")
}
