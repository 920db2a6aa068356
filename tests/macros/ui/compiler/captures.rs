fn main() {
    let factor = std::env::args().count();
    let _job = ringleader::job(2, move |n: usize| n * factor);
}
