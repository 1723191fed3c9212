;; Copies standard input to standard output, with a to z in capitals.
;; It is written as text so that it needs no compiler. A .wasm file built for wasm32-wasip1 is used in the same way.
(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))

  ;; At 0 is the buffer's address, at 4 its length, at 8 the count of bytes moved, and at 16 the buffer.
  (memory (export "memory") 1)
  (global $escaped (mut i32) (i32.const 0))

  ;; The letter after a backslash stays as it is, or \n would stop being JSON.
  (func $upper (param $byte i32) (result i32)
    (if (global.get $escaped)
      (then (global.set $escaped (i32.const 0)) (return (local.get $byte))))
    (global.set $escaped (i32.eq (local.get $byte) (i32.const 92)))
    (select
      (i32.sub (local.get $byte) (i32.const 32))
      (local.get $byte)
      (i32.lt_u (i32.sub (local.get $byte) (i32.const 97)) (i32.const 26))))

  (func (export "_start") (local $count i32) (local $at i32)
    (i32.store (i32.const 0) (i32.const 16))
    (loop $blocks
      (i32.store (i32.const 4) (i32.const 4096))
      (if (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8)) (then unreachable))
      (if (i32.eqz (local.tee $count (i32.load (i32.const 8)))) (then return))
      (local.set $at (i32.const 0))
      (loop $bytes
        (i32.store8 offset=16 (local.get $at) (call $upper (i32.load8_u offset=16 (local.get $at))))
        (br_if $bytes (i32.lt_u (local.tee $at (i32.add (local.get $at) (i32.const 1))) (local.get $count))))
      (i32.store (i32.const 4) (local.get $count))
      (if (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)) (then unreachable))
      (br $blocks))))
