//! `#[task]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, FnArg, Ident, ItemFn, LitStr, Pat, ReturnType, Signature, Type, parse_quote};

use crate::parameter::{Parameter, check_owned, is_state_marker};
use crate::spelling::{self, canonical, name_and_arguments};

#[derive(Default)]
struct Options {
    typed_error: bool,
    state: bool,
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
                Some("jobs") => options.jobs = Some(option.value()?.parse()?),
                Some("name") => options.name = Some(option.value()?.parse()?),
                _ => {
                    return Err(option
                        .error("expected `typed_error`, `state`, `jobs = ..` or `name = \"..\"`"));
                }
            }
            match options.state && options.typed_error {
                true => Err(option.error("`state` and `typed_error` cannot be combined")),
                false => Ok(()),
            }
        });
        parser.parse2(tokens)?;
        Ok(options)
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
    let Output { value, wrapper, split, spelled } = Output::new(signature, &options)?;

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
    let wire_signature = format!("{} -> {spelled}", canonical(quote!((#(#travelling),*))));

    let task_name = match &options.name {
        Some(text) => quote!(#text),
        None => quote!(::core::any::type_name_of_val(&#name)),
    };
    let keep = options.state.then(|| quote!(.map(#private::keep)));
    let jobs = options.jobs.as_ref().unwrap_or(name);
    let (type_doc, job_doc) = (
        format!(" Makes jobs for the task `{name}`."),
        format!(" A call of `{name}` that a worker can make."),
    );
    let item_type = items.pop().flatten().filter(|_| items.is_empty() && !options.state);
    let staged = item_type.map(|item| {
        quote!(.staged(
            |__payload, __parts| {
                #[allow(unused_imports)]
                use #private::NoParts as _;
                #private::scatter(#private::Parts::<#value>::SCATTER, || __call(__payload), __parts)
            },
            {
                #[allow(unused_imports)]
                use #private::NoParts as _;
                #private::Parts::<#item>::GATHER
            },
        ))
    });
    let takes_state = parameters.iter().any(|it| matches!(it, Parameter::State(_)));
    let stateful = takes_state.then(|| quote!(.stateful()));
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
            #[inline(always)]
            fn __call(__payload: &mut #private::Payload) -> ::ringleader::Result<#value> {
                #private::with_arguments::<#markers, _>(__payload, |#pattern| {
                    let __output = #name(#(#arguments),*);
                    #split #keep
                })
            }
            static __TASK: #private::Task = #private::Task::new(
                || #task_name,
                (::core::file!(), ::core::line!(), ::core::column!()),
                #wire_signature,
                |__payload, __reply| #private::reply::<#value, #wrapper>(__call(__payload)?, __reply),
            )#staged #stateful;
            ::ringleader::__link!(TASKS, &__TASK);

            impl #jobs {
                #[doc = #job_doc]
                #[allow(dead_code)]
                #[inline]
                #visibility fn job<'job>(#(#taken),*) -> ::ringleader::Job<'job, #value> {
                    #private::job::<#value, #wrapper>(&__TASK, move |__payload| {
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

struct Output {
    /// The type that the caller gets.
    value: TokenStream,
    wrapper: TokenStream,
    /// Turns `__output` into a `ringleader::Result`.
    split: TokenStream,
    spelled: String,
}

impl Output {
    fn new(signature: &Signature, options: &Options) -> syn::Result<Self> {
        let private = quote!(::ringleader::__private);
        let returned: Type = match &signature.output {
            ReturnType::Type(_, ty) if matches!(**ty, Type::Never(_)) => parse_quote!(()),
            ReturnType::Type(_, ty) => (**ty).clone(),
            ReturnType::Default => parse_quote!(()),
        };
        let is_result = match options.typed_error {
            true => quote!(false),
            false => quote!({
                #[allow(unused_imports)]
                use #private::NotResult as _;
                #private::Probe::<#returned>::IS_RESULT
            }),
        };
        let as_returned =
            quote_spanned!(returned.span()=> <#returned as #private::Returned<#is_result>>);
        let convert = quote_spanned!(returned.span()=> #private::Failure(::core::option::Option::Some(__error)).into_failure());
        let split = quote! {
            #as_returned::split(__output).map_err(|__error| {
                #[allow(unused_imports)]
                use #private::{ViaBox as _, ViaSendBox as _};
                #convert
            })
        };
        if options.state {
            return Ok(Self {
                value: quote!(()),
                wrapper: spelling::identity(),
                split,
                spelled: "()".into(),
            });
        }
        let travelling = travelling_part(&returned, options.typed_error);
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
