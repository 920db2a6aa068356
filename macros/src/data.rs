//! `#[data]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::visit_mut::VisitMut;
use syn::{Data, DeriveInput, Error, Field, Fields, Ident, Type, parse_quote};

use crate::checks::Checks;
use crate::spelling::{self, canonical, mentions};

pub fn expand(options: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    crate::options::refuse_options(&options)?;
    let misplaced = |span| Error::new(span, "`#[data]` goes on a struct or an enum");
    let mut input: DeriveInput = syn::parse2(item).map_err(|error| misplaced(error.span()))?;
    if let Some(lifetime) = input.generics.lifetimes().next() {
        return Err(Error::new_spanned(
            lifetime,
            "a type that travels cannot borrow: own the data",
        ));
    }
    let name = input.ident.clone();
    let generics: Vec<_> = input.generics.type_params().map(|it| it.ident.clone()).collect();
    let constants = input.generics.const_params().map(|it| it.ident.clone());
    let all_generics: Vec<_> = constants.chain(generics.clone()).collect();
    // A field that may be left out may have a type that does not exist.
    let body = DeriveInput { attrs: Vec::new(), ..input.clone() };
    let is_checkable = !mentions(&body, "cfg") && !mentions(&body, "cfg_attr");
    let is_struct = matches!(input.data, Data::Struct(_));
    let (layout, fields): (_, Vec<_>) = match &mut input.data {
        Data::Struct(data) => (describe(&data.fields), data.fields.iter_mut().collect()),
        Data::Enum(data) => {
            let variants =
                data.variants.iter().map(|it| format!("{}{}", it.ident, describe(&it.fields)));
            let layout = format!("{{{}}}", variants.collect::<Vec<_>>().join(", "));
            (layout, data.variants.iter_mut().flat_map(|variant| &mut variant.fields).collect())
        }
        Data::Union(data) => return Err(misplaced(data.union_token.span)),
    };
    // Rkyv copies a struct of plain fields in one piece, unless one of them has a wrapper.
    let may_be_plain = is_struct && !fields.iter().any(|it| spelling::is_container(&it.ty));
    let mut checks = Checks::new(format!("__FIELD_OF_{}", name.unraw()));
    let adapt = |field: &mut Field| {
        let checked =
            is_checkable.then(|| check(field, &name, &all_generics, &mut checks)).flatten();
        let is_recursive = adapt(field, &name, &generics, may_be_plain);
        checked.into_iter().for_each(|ty| field.ty = ty);
        is_recursive
    };
    let recursive_fields = fields.into_iter().map(adapt).filter(|&it| it).count();

    // Rkyv's bounds on fields would be circular, so they are put on the context and, where a
    // generic field has lost its own, on the type's parameters.
    let bounded = if recursive_fields > 0 { generics.as_slice() } else { &[] };
    let rkyv = quote!(::ringleader::rkyv);
    let layout_name = name.to_string();
    let attributes = std::mem::take(&mut input.attrs);
    let checks = checks.constants;
    Ok(quote! {
        #(#checks)*
        #[derive(#rkyv::Archive, #rkyv::Serialize, #rkyv::Deserialize)]
        #[rkyv(
            crate = #rkyv,
            archive_bounds(#(#bounded: #rkyv::Archive,)*),
            serialize_bounds(
                __S: #rkyv::ser::Writer + #rkyv::ser::Allocator + #rkyv::ser::Sharing,
                __S::Error: #rkyv::rancor::Source,
                #(#bounded: #rkyv::Serialize<__S>,)*
            ),
            deserialize_bounds(
                __D: #rkyv::de::Pooling,
                __D::Error: #rkyv::rancor::Source,
                #(#rkyv::Archived<#bounded>: #rkyv::Deserialize<#bounded, __D>,)*
            ),
            bytecheck(bounds(
                __C: #rkyv::validation::ArchiveContext + #rkyv::validation::SharedContext,
                __C::Error: #rkyv::rancor::Source,
                #(#rkyv::Archived<#bounded>: #rkyv::bytecheck::CheckBytes<__C>,)*
            )),
        )]
        #[::ringleader::__private::restore_types]
        #(#attributes)*
        #input

        ::ringleader::__link!(LAYOUTS, (#layout_name, #layout));
    })
}

/// The type that rkyv's derives are shown, so that they say nothing of a field that cannot travel.
fn check(field: &Field, name: &Ident, generics: &[Ident], checks: &mut Checks) -> Option<Type> {
    let has_own_wrapper =
        field.attrs.iter().any(|it| it.path().is_ident("rkyv") && mentions(it, "with"));
    let mentioned = |word: &str| mentions(&field.ty, word);
    let is_generic = generics.iter().any(|it| mentioned(&it.to_string()));
    let is_known = spelling::is_leaf(&field.ty) && !mentioned("Buffer") && !mentioned("BufferMut");
    if has_own_wrapper
        || is_known
        || is_generic
        || mentioned("Self")
        || mentioned(&name.to_string())
    {
        return None;
    }
    let wrapper = spelling::wrapper(&field.ty).unwrap_or_else(spelling::identity);
    let checked = checks.check(
        (&field.ty, field.ty.to_token_stream()),
        "is_field",
        |ty| quote!(#ty, #wrapper),
    );
    Some(parse_quote!(#checked))
}

/// Gives the fields their own types back, once rkyv's derives have seen those that [`check`] has made.
pub fn restore_types(_: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    struct Restore;
    impl VisitMut for Restore {
        fn visit_field_mut(&mut self, field: &mut Field) {
            while mentions(&field.ty, "__private")
                && let Some((name, inner)) = spelling::name_and_arguments(&field.ty)
                && let ("After", [inner]) = (name.as_str(), inner.as_slice())
            {
                field.ty = (*inner).clone();
            }
        }
    }
    let mut input: DeriveInput = syn::parse2(item)?;
    Restore.visit_derive_input_mut(&mut input);
    Ok(input.into_token_stream())
}

/// Adds rkyv's attributes to a field, and returns whether it contains the type itself.
fn adapt(field: &mut Field, name: &Ident, generics: &[Ident], may_be_plain: bool) -> bool {
    let is_set =
        |option| field.attrs.iter().any(|it| it.path().is_ident("rkyv") && mentions(it, option));
    let (has_wrapper, omits_bounds) = (is_set("with"), is_set("omit_bounds"));
    let is_recursive = mentions(&field.ty, &name.to_string()) || mentions(&field.ty, "Self");
    let is_generic = generics.iter().any(|generic| mentions(&field.ty, &generic.to_string()));

    // Without the bounds of concrete fields, types can also contain each other.
    if !omits_bounds && (is_recursive || !is_generic) {
        field.attrs.push(parse_quote!(#[rkyv(omit_bounds)]));
    }
    let mut wrapper = spelling::wrapper(&field.ty);
    // Only a field that has no bounds can be part of a circle of types.
    let may_lead_back =
        (omits_bounds || !is_generic) && !may_be_plain && !spelling::is_leaf(&field.ty);
    if is_recursive || may_lead_back {
        let inner = wrapper.unwrap_or_else(spelling::identity);
        wrapper = Some(quote!(::ringleader::__private::Recursive<#inner>));
    }
    if let Some(wrapper) = wrapper.filter(|_| !has_wrapper) {
        field.attrs.push(parse_quote!(#[rkyv(with = #wrapper)]));
    }
    is_recursive
}

fn describe(fields: &Fields) -> String {
    let (names, types) = (fields.iter().map(|it| &it.ident), fields.iter().map(|it| &it.ty));
    match fields {
        Fields::Named(_) => canonical(quote!({ #(#names: #types),* })),
        Fields::Unnamed(_) => canonical(quote!((#(#types),*))),
        Fields::Unit => String::new(),
    }
}
