// What WGSL lacks, or leaves to the driver. A shader gets only the functions that it calls.
// A 64-bit value is a vec2<u32>, low word first. That goes for a float64's bits too.

// Drivers rewrite floats as if there were no NaN, infinity or rounding. They cannot see through a uniform zero.
fn opaque(bits: u32) -> u32 { return bits ^ uniforms[0].x; }
fn exact_f32(a: f32) -> f32 { return bitcast<f32>(opaque(bitcast<u32>(a))); }
fn isnan_f32(a: f32) -> bool { return (bitcast<u32>(a) & 0x7fffffffu) > 0x7f800000u; }
fn ordered_f32(a: f32, b: f32) -> bool { return !(isnan_f32(a) | isnan_f32(b)); }
fn negative_f32(a: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a) ^ opaque(0x80000000u)); }
fn minimum_f32(a: f32, b: f32) -> f32 { return select(b, a, isnan_f32(a) | ((a < b) & !isnan_f32(b))); }
fn maximum_f32(a: f32, b: f32) -> f32 { return select(b, a, isnan_f32(a) | ((b < a) & !isnan_f32(b))); }

// Exact, by long division of the mantissas.
fn fmod_f32(a: f32, b: f32) -> f32 {
  let x = bitcast<u32>(a) & 0x7fffffffu;
  let y = bitcast<u32>(b) & 0x7fffffffu;
  if (x >= 0x7f800000u || y > 0x7f800000u || y == 0u) { return bitcast<f32>(opaque(0x7fc00000u)); }
  if (x < y) { return a; }
  let scale = max(y >> 23u, 1u);
  let divisor = y - ((scale - 1u) << 23u);
  var left = (x - ((max(x >> 23u, 1u) - 1u) << 23u)) % divisor;
  for (var gap = max(x >> 23u, 1u) - scale; gap > 0u; gap -= min(gap, 8u)) { left = (left << min(gap, 8u)) % divisor; }
  let shift = min(countLeadingZeros(left) - 8u, scale - 1u);
  let bits = select((left << shift) + ((scale - 1u - shift) << 23u), 0u, left == 0u);
  return bitcast<f32>(bits | (bitcast<u32>(a) & 0x80000000u));
}

struct Texels { low: vec4<u32>, high: vec4<u32> }

fn extend_i32(a: i32) -> vec2<u32> { return vec2(u32(a), u32(a >> 31u)); }
fn add_64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return vec2(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }
fn subtract_64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn negate_if(a: vec2<u32>, condition: bool) -> vec2<u32> { return select(a, subtract_64(vec2(0u), a), condition); }
fn is_signed(a: vec2<u32>) -> bool { return a.y >= 0x80000000u; }
fn absolute_i64(a: vec2<u32>) -> vec2<u32> { return negate_if(a, is_signed(a)); }
fn less_u64(a: vec2<u32>, b: vec2<u32>) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }
fn less_i64(a: vec2<u32>, b: vec2<u32>) -> bool { return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x)); }

fn multiply_64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let first = (a.x >> 16u) * (b.x & 0xffffu) + (((a.x & 0xffffu) * (b.x & 0xffffu)) >> 16u);
  let second = (a.x & 0xffffu) * (b.x >> 16u) + (first & 0xffffu);
  return vec2(a.x * b.x, (a.x >> 16u) * (b.x >> 16u) + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

fn left_shift_64(a: vec2<u32>, count: u32) -> vec2<u32> {
  let n = count & 31u;
  return select(vec2(a.x << n, (a.y << n) | (a.x >> 1u >> (31u - n))), vec2(0u, a.x << n), count >= 32u);
}

fn right_shift_u64(a: vec2<u32>, count: u32) -> vec2<u32> {
  let n = count & 31u;
  return select(vec2((a.x >> n) | (a.y << 1u << (31u - n)), a.y >> n), vec2(a.y >> n, 0u), count >= 32u);
}

fn right_shift_i64(a: vec2<u32>, count: u32) -> vec2<u32> {
  let sign = vec2(u32(i32(a.y) >> 31u));
  return right_shift_u64(a ^ sign, count) ^ sign;
}

// The quotient, then the remainder.
fn divide_u64(a: vec2<u32>, b: vec2<u32>) -> vec4<u32> {
  if ((a.y | b.y) == 0u) { return vec4(a.x / b.x, 0u, a.x % b.x, 0u); }
  var quotient = a;
  var left = vec2(0u);
  for (var step = 0; step < 64; step++) {
    let carries = is_signed(left);
    left = left_shift_64(left, 1u) | vec2(quotient.y >> 31u, 0u);
    let fits = carries | !less_u64(left, b);
    quotient = left_shift_64(quotient, 1u) | vec2(u32(fits), 0u);
    left = select(left, subtract_64(left, b), fits);
  }
  return vec4(quotient, left);
}

fn divide_i64(a: vec2<u32>, b: vec2<u32>) -> vec4<u32> {
  let both = divide_u64(absolute_i64(a), absolute_i64(b));
  return vec4(negate_if(both.xy, is_signed(a ^ b)), negate_if(both.zw, is_signed(a)));
}

fn twos_64(a: vec2<u32>) -> u32 { return select(countTrailingZeros(a.x), 32u + countTrailingZeros(a.y), a.x == 0u) & 63u; }

// Stein's algorithm.
fn gcd_64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  var odd = select(a, b, less_u64(a, b));
  var rest = select(b, a, less_u64(a, b));
  odd = right_shift_u64(odd, twos_64(odd));
  while (any(rest != vec2(0u))) {
    let other = right_shift_u64(rest, twos_64(rest));
    rest = negate_if(subtract_64(other, odd), less_u64(other, odd));
    odd = select(odd, other, less_u64(other, odd));
  }
  return left_shift_64(odd, twos_64(a | b));
}

// The bits that are shifted out only break ties, so one bit stands for them all.
fn f32_from_u64(a: vec2<u32>) -> f32 {
  let shift = 32u - countLeadingZeros(a.y);
  let top = right_shift_u64(a, shift);
  return f32(top.x | u32(any(left_shift_64(top, shift) != a))) * bitcast<f32>((127u + shift) << 23u);
}

fn f32_from_i64(a: vec2<u32>) -> f32 { return f32_from_u64(absolute_i64(a)) * select(1.0, -1.0, is_signed(a)); }

// As on the CPU, what does not fit becomes the lowest integer.
fn integer_from_f32(a: f32) -> vec2<u32> {
  let exponent = (bitcast<u32>(a) >> 23u) & 0xffu;
  let mantissa = vec2(0u, (bitcast<u32>(a) << 8u) | 0x80000000u);
  return truncate(mantissa, i32(exponent) - 127, bitcast<i32>(a) < 0);
}

fn integer_from_f64(a: vec2<u32>) -> vec2<u32> {
  return truncate(left_shift_64(a, 11u) | vec2(0u, 0x80000000u), i32((a.y >> 20u) & 0x7ffu) - 1023, is_signed(a));
}

fn truncate(mantissa: vec2<u32>, exponent: i32, is_negative: bool) -> vec2<u32> {
  let whole = negate_if(right_shift_u64(mantissa, u32(63 - clamp(exponent, 0, 63))), is_negative);
  return select(select(whole, vec2(0u), exponent < 0), vec2(0u, 0x80000000u), exponent > 63);
}

fn i32_from_f32(a: f32) -> i32 { return select(i32(-2147483648), i32(a), (bitcast<u32>(a) & 0x7fffffffu) < 0x4f000000u); }
fn saturate_i32(a: vec2<u32>) -> i32 { return select(i32(-2147483648), i32(a.x), all(extend_i32(i32(a.x)) == a)); }

fn absolute_f64(a: vec2<u32>) -> vec2<u32> { return vec2(a.x, a.y & 0x7fffffffu); }
fn negative_f64(a: vec2<u32>) -> vec2<u32> { return vec2(a.x, a.y ^ opaque(0x80000000u)); }
fn isnan_f64(a: vec2<u32>) -> bool { return less_u64(vec2(0u, 0x7ff00000u), absolute_f64(a)); }
fn ordered_f64(a: vec2<u32>, b: vec2<u32>) -> bool { return !(isnan_f64(a) | isnan_f64(b)); }
fn rank_f64(a: vec2<u32>) -> vec2<u32> { return negate_if(absolute_f64(a), is_signed(a)); }
fn less_f64(a: vec2<u32>, b: vec2<u32>) -> bool { return ordered_f64(a, b) & less_i64(rank_f64(a), rank_f64(b)); }
fn equal_f64(a: vec2<u32>, b: vec2<u32>) -> bool { return ordered_f64(a, b) & all(rank_f64(a) == rank_f64(b)); }

// From here on the device needs 64-bit integers.
fn join(a: vec2<u32>) -> u64 { return u64(a.x) | (u64(a.y) << 32u); }
fn split(a: u64) -> vec2<u32> { return vec2(u32(a), u32(a >> 32u)); }

fn native_divide_u64(a: vec2<u32>, b: vec2<u32>) -> vec4<u32> {
  let quotient = join(a) / join(b);
  return vec4(split(quotient), split(join(a) - quotient * join(b)));
}

// And from here on float64.
fn real(a: vec2<u32>) -> f64 { return bitcast<f64>(join(a)); }
fn exact_f64(a: f64) -> vec2<u32> { return split(bitcast<u64>(a)) ^ vec2(opaque(0u)); }
fn f64_from_u64(a: vec2<u32>) -> vec2<u32> { return exact_f64(f64(a.y) * 4294967296.0lf + f64(a.x)); }
fn f64_from_i64(a: vec2<u32>) -> vec2<u32> { return exact_f64(f64(i32(a.y)) * 4294967296.0lf + f64(a.x)); }

fn with_sign_f64(a: vec2<u32>, like: vec2<u32>) -> vec2<u32> { return vec2(a.x, a.y | (like.y & 0x80000000u)); }

// Lavapipe's own rounds halves the wrong way. Adding 2**52 leaves no bits for a fraction.
fn rint_f64(a: vec2<u32>) -> vec2<u32> {
  let large = real(vec2(opaque(0u), 0x43300000u));
  let whole = exact_f64(real(exact_f64(real(absolute_f64(a)) + large)) - large);
  return select(with_sign_f64(whole, a), a, absolute_f64(a).y >= 0x43300000u);
}

fn fmod_f64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let x = join(absolute_f64(a));
  let y = join(absolute_f64(b));
  if (absolute_f64(a).y >= 0x7ff00000u || isnan_f64(b) || y == 0lu) { return vec2(0u, 0x7ff80000u); }
  if (x < y) { return a; }
  let own = max(u32(x >> 52u), 1u);
  let scale = max(u32(y >> 52u), 1u);
  let divisor = y - (u64(scale - 1u) << 52u);
  var left = (x - (u64(own - 1u) << 52u)) % divisor;
  for (var gap = own - scale; gap > 0u; gap -= min(gap, 11u)) { left = (left << min(gap, 11u)) % divisor; }
  let words = split(left);
  let shift = min(select(countLeadingZeros(words.y), 32u + countLeadingZeros(words.x), words.y == 0u) - 11u, scale - 1u);
  let bits = select(split((left << shift) + (u64(scale - 1u - shift) << 52u)), vec2(0u), left == 0lu);
  return with_sign_f64(bits, a);
}

// A thread remembers its first failure, and reports it when it ends.
struct Failure { site: u32, numbers: vec4<u32> }

fn require_that(holds: bool, site: u32, first: vec2<u32>, second: vec2<u32>, failure: ptr<function, Failure>) -> bool {
  let is_first = !holds & ((*failure).site == 0xffffffffu);
  *failure = Failure(select((*failure).site, site, is_first), select((*failure).numbers, vec4(first, second), is_first));
  return holds;
}

// The first thread to report in a call fills in the status. The lowest is kept too, for an exact report.
fn report(failure: Failure, thread: u32) {
  let header = uniforms[0];
  if (failure.site != 0xffffffffu && (header.w == 0xffffffffu || header.w == thread)) {
    let earliest = atomicMin(&status[0], header.z);
    if (earliest >= header.z) { atomicMin(&status[1], thread); }
    // As a loop, since lavapipe pays for each store in a branch that no thread takes.
    for (var k = 0u; k < 5u && earliest == 0xffffffffu; k++) {
      atomicStore(&status[2u + k], select(failure.numbers[(k + 3u) % 4u], failure.site, k == 0u));
    }
  }
}
