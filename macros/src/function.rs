//! What the code for a task and for an actor's method have in common: its arguments and its result.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, FnArg, GenericParam, Ident, Pat, Signature, Type};

use crate::checks::Checks;
use crate::output::{Errors, Output, Yielder, conversion, return_type};
use crate::parameter::Parameter;
use crate::spelling::{canonical, mentions, private};

pub struct Function {
    /// Items that must be in scope for the types below.
    pub checks: Vec<TokenStream>,
    /// What its generic types must be, to travel.
    pub bounds: Vec<TokenStream>,
    /// The library's type for the list of parameters, what the encoder is given, and what the decoded
    /// list is bound to.
    pub markers: TokenStream,
    pub lent: TokenStream,
    pub pattern: TokenStream,
    /// The parameters of what makes its job.
    pub taken: Vec<TokenStream>,
    /// What the function is called with.
    pub arguments: Vec<TokenStream>,
    /// The type of its only parameter, if that can be the item of a stage.
    pub item: Option<Type>,
    /// Whether it has a `#[state]` parameter, and whether one is `&mut`.
    pub changes_state: Option<bool>,
    pub is_async: bool,
    pub yielder: Option<Yielder>,
    pub output: Output,
    pub wire_signature: String,
    returned: Type,
}

impl Function {
    /// `signature` has no `self`. A result that `stays` on the worker is not sent.
    pub fn new(signature: &Signature, errors: &Errors, stays: bool) -> syn::Result<Self> {
        if let Some(word) = &signature.unsafety {
            let advice = "a task cannot be unsafe: call the unsafe function from a safe one";
            return Err(Error::new_spanned(word, advice));
        }
        let generics = generic_names(signature);
        let is_generic = |ty: &Type| generics.iter().any(|it| mentions(ty, &it.to_string()));
        let returned = return_type(signature);
        let yielder = Yielder::of(&returned).filter(|_| !stays);
        let result = yielder.as_ref().map_or(&returned, |it| &it.item);
        let mut this = Self {
            checks: Vec::new(),
            bounds: Vec::new(),
            markers: quote!(()),
            lent: quote!(()),
            pattern: quote!(()),
            taken: Vec::new(),
            arguments: Vec::new(),
            item: None,
            changes_state: None,
            is_async: signature.asyncness.is_some(),
            output: Output::new(result, errors, stays, is_generic(result))?,
            yielder,
            wire_signature: String::new(),
            returned,
        };

        let (mut checks, mut passages) = (Checks::new("__CHECK"), Vec::new());
        for (at, input) in signature.inputs.iter().enumerate() {
            let (parameter, variable) =
                (Parameter::parse(input)?, variable_for(at, input, &signature.ident));
            let FnArg::Typed(input) = input else { continue };
            this.arguments.push(parameter.argument(&variable));
            if let Parameter::State(reference) = parameter {
                this.add_state(reference)?;
            }
            let Some(mut passage) = parameter.passage(&variable, input.ty.span()) else { continue };
            match is_generic(&input.ty) {
                true => this.bounds.push(passage.bound.clone()),
                false => {
                    let spelled = parameter.item_type().unwrap_or(&input.ty);
                    passage.marker =
                        checks.check((spelled, passage.marker), "is_parameter", Clone::clone);
                }
            }
            this.item = parameter.item_type().filter(|_| passages.is_empty()).cloned();
            passages.push((variable, passage, &input.ty));
        }
        for (variable, passage, _) in passages.iter().rev() {
            this.prepend(&passage.marker, &passage.lent, variable);
            let ty = &passage.taken;
            this.taken.insert(0, quote!(#variable: #ty));
        }

        let Output { value, wrapper, travelling, .. } = &mut this.output;
        let span = travelling.span();
        if is_generic(travelling) {
            this.bounds.push(quote_spanned!(span=> #value: ::ringleader::Travels<#wrapper>));
        } else if !stays {
            let marker = |wrapper: &_| quote_spanned!(span=> ::ringleader::__private::Owned<#value, #wrapper>);
            *wrapper = checks.check((travelling, wrapper.clone()), "is_parameter", marker);
        }
        let (parameters, result) = (passages.iter().map(|it| it.2), canonical(travelling));
        let result = if this.yielder.is_some() { format!("Iterator<{result}>") } else { result };
        this.wire_signature = format!("{} -> {result}", canonical(quote!((#(#parameters),*))));
        Ok(Self { checks: checks.constants, ..this })
    }

    fn add_state(&mut self, reference: &syn::TypeReference) -> syn::Result<()> {
        let is_mutable = reference.mutability.is_some();
        self.changes_state = self.changes_state.max(Some(is_mutable));
        if is_mutable && self.is_async {
            let advice = "async jobs run side by side, so they can only share state: take `&T` with a \
                          `RefCell` inside, or use an actor";
            return Err(Error::new_spanned(reference, advice));
        }
        Ok(())
    }

    /// Puts a parameter before the others that travel.
    pub fn prepend(&mut self, marker: &TokenStream, source: &TokenStream, binding: impl ToTokens) {
        let Self { markers, lent, pattern, .. } = self;
        (*markers, *lent, *pattern) =
            (quote!((#marker, #markers)), quote!((#source, #lent)), quote!((#binding, #pattern)));
    }

    /// Whether it runs as a future.
    pub fn suspends(&self) -> bool {
        self.is_async || self.yielder.is_some()
    }

    /// A block that decodes `__payload`, evaluates `call` and gives its result, on which the method
    /// call `then` follows. If it [suspends](Self::suspends), that is the body of an async function
    /// which owns the payload; and one that yields sends its items to `__outlet`, after `then`.
    pub fn body(&self, call: &TokenStream, then: Option<TokenStream>) -> TokenStream {
        let Self { markers, pattern, output: Output { value, wrapper, split, .. }, .. } = self;
        let private = private(Span::call_site());
        if !self.suspends() {
            return quote!({
                #private::with_arguments::<#markers, _>(__payload, |#pattern| {
                    let __output = #call;
                    #split #then
                })
            });
        }
        let arguments =
            quote!(let (_view, #pattern) = #private::arguments::<#markers>(&mut __payload)?;);
        let call = if self.is_async { quote!(#call.await) } else { call.clone() };
        let Some(Yielder { is_async, is_in_result, .. }) = &self.yielder else {
            return quote!({
                #arguments
                let __output = #call;
                #split #then
            });
        };
        let convert = conversion(self.returned.span());
        let unwrap = is_in_result.then(|| quote!(.map_err(#convert)?));
        let send = if *is_async { quote!(send_stream) } else { quote!(send_iterator) };
        // What the call borrows lasts only for its statement.
        quote!({
            #arguments
            match #call #unwrap {
                __items => {
                    #then
                    __outlet.#send::<_, #value, #wrapper>(__items, |__output| #split).await;
                }
            }
            ::core::result::Result::Ok(())
        })
    }

    /// `future`, which runs its [body](Self::body), with the runtime that it may need.
    pub fn on_runtime(&self, future: TokenStream) -> TokenStream {
        match self.is_async || self.yielder.as_ref().is_some_and(|it| it.is_async) {
            true => quote!(::ringleader::__private::on_runtime(#future)),
            false => future,
        }
    }

    /// The type of the value of that future, and the rkyv wrapper for it.
    pub fn reply(&self) -> TokenStream {
        let Output { value, wrapper, .. } = &self.output;
        match self.yielder {
            Some(_) => quote!((), ::ringleader::rkyv::with::Identity),
            None => quote!(#value, #wrapper),
        }
    }

    /// The name of its job's type, and an expression for a job of `task`.
    pub fn job(&self, task: &TokenStream) -> (TokenStream, TokenStream) {
        let Self { markers, lent, output: Output { value, wrapper, .. }, .. } = self;
        let (ty, make) = match self.yielder {
            Some(_) => (quote!(StreamingJob), quote!(streaming_job)),
            None => (quote!(Job), quote!(job)),
        };
        let job = quote! {
            ::ringleader::__private::#make::<#value, #wrapper>(#task, move |__payload| {
                ::ringleader::__private::encode::<#markers>(#lent, __payload)
            })
        };
        (ty, job)
    }

    /// An expression for its `Task`.
    pub fn task(&self, id: &TokenStream, name: &TokenStream, run: &TokenStream) -> TokenStream {
        let (signature, stateful) = (&self.wire_signature, self.changes_state.iter());
        quote! {
            ::ringleader::__private::Task::new(
                #id,
                || #name,
                (::core::file!(), ::core::line!(), ::core::column!()),
                #signature,
                #run,
            )#(.stateful(#stateful))*
        }
    }
}

/// Items that list `task` as the static `__TASK`, with the id [`named_id`].
pub fn listed_by_name(task: &TokenStream) -> TokenStream {
    quote! {
        static __ID: ::core::sync::atomic::AtomicU64 = ::core::sync::atomic::AtomicU64::new(0);
        static __TASK: ::ringleader::__private::Task = #task;
        ::ringleader::__link!(TASKS, &__TASK);
    }
}

pub fn named_id() -> TokenStream {
    quote!(::ringleader::__private::TaskId::Named(&__ID))
}

/// What the generated items are forgiven.
pub fn allowances() -> TokenStream {
    quote! {
        #[allow(
            clippy::too_many_arguments,
            clippy::type_complexity,
            clippy::diverging_sub_expression,
            clippy::match_single_binding,
            clippy::multiple_bound_locations,
            clippy::unit_arg,
            deprecated,
            unreachable_code,
            unused_mut,
            private_bounds
        )]
    }
}

/// Those of its types and constants.
pub fn generic_names(signature: &Signature) -> Vec<&Ident> {
    let names = signature.generics.params.iter().filter_map(|parameter| match parameter {
        GenericParam::Type(it) => Some(&it.ident),
        GenericParam::Const(it) => Some(&it.ident),
        GenericParam::Lifetime(_) => None,
    });
    names.collect()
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
