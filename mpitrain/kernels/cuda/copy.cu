// out = x, out += x (ADD), or out = 0 where x is null, from type `In` to type `Out`; and scaling in place.

template <class E> DEVICE void combine(Out& out, E x) {
  if constexpr (ADD) assign(out, widen(out) + widen(x));
  else assign(out, widen(x));
}

KERNEL(256) copy_flat(Out* out, const In* x, i64 count, i64 aligned) {
  sweep<8>(count, aligned, grid_thread(), grid_threads(), [&](auto size, i64 i) {
    constexpr int N = decltype(size)::value;
    Packed<In, N> from = {};
    Packed<Out, N> to = {};
    if (x) from = *reinterpret_cast<const Packed<In, N>*>(x + i);
    if (ADD) to = *reinterpret_cast<const Packed<Out, N>*>(out + i);
    EACH(j, N) combine(to.at[j], from.at[j]);
    *reinterpret_cast<Packed<Out, N>*>(out + i) = to;
  });
}

KERNEL(256) scale(Out* x, i64 count, float factor) {
  if (const i64 i = grid_thread(); i < count) assign(x[i], widen(x[i]) * factor);
}

struct Axes { i64 of[4]; };

template <class E> struct Strided {
  E* data;
  Axes strides;
};

KERNEL(256) copy_strided(Strided<Out> out, Strided<const In> x, i64 count, Axes shape) {
  i64 rest = grid_thread(), to = 0, from = 0;
  if (rest >= count) return;
  UNROLLED for (int axis = 3; axis >= 0; --axis) {
    const i64 index = rest % shape.of[axis];
    rest /= shape.of[axis];
    to += index * out.strides.of[axis];
    from += index * x.strides.of[axis];
  }
  In value = {};
  if (x.data) value = x.data[from];
  combine(out.data[to], value);
}
