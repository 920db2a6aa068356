//! `#[data]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Data, DeriveInput, Error, Field, Fields, Ident, parse_quote};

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
    let adapt = |field| adapt(field, &name, &generics, may_be_plain);
    let recursive_fields = fields.into_iter().map(adapt).filter(|&it| it).count();

    // Rkyv's bounds on fields would be circular, so they are put on the context and, where a
    // generic field has lost its own, on the type's parameters.
    let bounded = if recursive_fields > 0 { generics.as_slice() } else { &[] };
    let rkyv = quote!(::ringleader::rkyv);
    let layout_name = name.to_string();
    let attributes = std::mem::take(&mut input.attrs);
    Ok(quote! {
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
        #(#attributes)*
        #input

        ::ringleader::__link!(LAYOUTS, (#layout_name, #layout));
    })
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
    let mut wrapper = spelling::path_wrapper(&field.ty);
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
