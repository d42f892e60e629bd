fn main() {
    guest::use_both_versions(64);
}
