//! What can be told about a type from how it is written.

use proc_macro2::{Delimiter, Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{GenericArgument, PathArguments, Type};

/// The type without parentheses, and without the invisible group around a `macro_rules!` argument.
pub fn bare(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => bare(&group.elem),
        Type::Paren(paren) => bare(&paren.elem),
        _ => ty,
    }
}

/// The last name in a type's path, and its type arguments.
pub fn name_and_arguments(ty: &Type) -> Option<(String, Vec<&Type>)> {
    let Type::Path(path) = bare(ty) else { return None };
    let last = path.path.segments.last()?;
    let mut types = Vec::new();
    if let PathArguments::AngleBracketed(arguments) = &last.arguments {
        types.extend(arguments.args.iter().filter_map(|argument| match argument {
            GenericArgument::Type(ty) => Some(ty),
            _ => None,
        }));
    }
    Some((last.ident.to_string(), types))
}

/// Whether a type has type arguments or is a `String`, and so is no plain struct or number.
pub fn is_container(ty: &Type) -> bool {
    mentions(ty, "String")
        || find(ty, &|token| matches!(token, TokenTree::Punct(it) if it.as_char() == '<')).is_some()
}

/// Whether a type is spelled only with standard names, and so holds none of the user's types.
pub fn is_leaf(ty: &Type) -> bool {
    const STANDARD: &str = "bool char f32 f64 i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize \
        str String PathBuf Box Option Vec VecDeque HashMap BTreeMap Buffer BufferMut";
    let is_standard = |name: &Ident| STANDARD.split(' ').any(|it| name == it);
    find(ty, &|token| matches!(token, TokenTree::Ident(name) if !is_standard(name))).is_none()
}

pub fn identity() -> TokenStream {
    quote!(::ringleader::rkyv::with::Identity)
}

/// The path of what the macros' output refers to.
pub fn private(span: Span) -> TokenStream {
    quote_spanned!(span=> ::ringleader::__private)
}

/// A constant expression that asks the compiler a question about a type that is not generic.
pub fn probe(ty: &Type, question: &str) -> TokenStream {
    let question = format_ident!("{question}");
    quote!({
        #[allow(unused_imports)]
        use ::ringleader::__private::Otherwise as _;
        ::ringleader::__private::Probe::<#ty>::#question
    })
}

/// The rkyv wrapper that reaches every `PathBuf` and `SystemTime` in a type, if it has any.
pub fn wrapper(ty: &Type) -> Option<TokenStream> {
    let each = quote!(::ringleader::__private::Each);
    if let Type::Tuple(tuple) = bare(ty) {
        let parts = wrappers(tuple.elems.iter())?;
        return Some(quote!(#each<(#(#parts,)*)>));
    }
    let (name, arguments) = name_and_arguments(ty)?;
    if name == "PathBuf" {
        return Some(quote!(::ringleader::AsPath));
    } else if name == "SystemTime" && arguments.is_empty() {
        let is_standard = probe(ty, "IS_TIME");
        return Some(quote!(<() as ::ringleader::__private::TimeWrapper<#is_standard>>::Wrapper));
    }
    Some(match (name.as_str(), wrappers(arguments.into_iter())?.as_slice()) {
        ("Vec" | "Option", [item]) => quote!(::ringleader::rkyv::with::Map<#item>),
        ("Box" | "VecDeque" | "HashSet" | "BTreeSet", [item]) => quote!(#each<#item>),
        ("HashMap" | "BTreeMap", [key, value, ..]) => {
            quote!(::ringleader::rkyv::with::MapKV<#key, #value>)
        }
        ("Result", [value, error]) => quote!(#each<(#value, #error)>),
        _ => return None,
    })
}

/// A wrapper for each of `types`, if any of them needs one.
fn wrappers<'a>(types: impl Iterator<Item = &'a Type>) -> Option<Vec<TokenStream>> {
    let found: Vec<_> = types.map(wrapper).collect();
    let is_needed = found.iter().any(Option::is_some);
    is_needed.then(|| found.into_iter().map(|it| it.unwrap_or_else(identity)).collect())
}

/// Finds a token, at any depth.
pub fn find(tokens: impl ToTokens, is_wanted: &impl Fn(&TokenTree) -> bool) -> Option<TokenTree> {
    tokens.into_token_stream().into_iter().find_map(|token| match &token {
        TokenTree::Group(group) => find(group.stream(), is_wanted),
        _ => is_wanted(&token).then_some(token),
    })
}

pub fn mentions(tokens: impl ToTokens, name: &str) -> bool {
    find(tokens, &|token| matches!(token, TokenTree::Ident(ident) if ident == name)).is_some()
}

/// The text by which two programs compare a type: no module paths, lifetimes or stray spaces.
pub fn canonical(tokens: impl ToTokens) -> String {
    let mut text = String::new();
    let mut tokens = tokens.into_token_stream().into_iter().peekable();
    while let Some(token) = tokens.next() {
        match token {
            TokenTree::Group(group) => {
                let (open, close) = match group.delimiter() {
                    Delimiter::Parenthesis => ("(", ")"),
                    Delimiter::Brace => ("{", "}"),
                    Delimiter::Bracket => ("[", "]"),
                    Delimiter::None => ("", ""),
                };
                text.extend([open, canonical(group.stream()).trim_end_matches([',', ' ']), close]);
            }
            TokenTree::Punct(punct) => match punct.as_char() {
                '\'' => drop(tokens.next()),
                ':' if tokens.next_if(|next| next.to_string() == ":").is_some() => {
                    let is_name = |c: char| c.is_alphanumeric() || c == '_';
                    text.truncate(text.trim_end_matches(is_name).len());
                }
                separator @ (',' | ':' | ';') => text.extend([separator, ' ']),
                other => text.push(other),
            },
            word => text.push_str(&word.to_string()),
        }
    }
    text
}
