// With the depth split, each part is stored apart, and gemm_finish.comp adds them in a fixed order.
uint partial_at(uint split, uint product, uint row, uint column) {
    return ((split * p.products + product) * rows + row) * ceil_divide(p.columns, 4) + column / 4;
}

#ifndef y_DTYPE
OUTPUT(partial)
struct Target { bool exists; uint at; };

Target aim(uint split, uint product, uint row, uint column) {
    return Target(row < rows && column < p.columns, partial_at(split, product, row, column));
}

void store(Target target, real4 sums) {
    if (target.exists) partial_store4(target.at, sums);
}
#endif
