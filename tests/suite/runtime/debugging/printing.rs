//! `print` and `assert`.

use super::*;

/// What the ignored `test` prints, without the places that start its lines.
fn printed(test: &str) -> Vec<String> {
    let output = subprocess(&format!("runtime::debugging::printing::{test}")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let place = format!("[{}:", file!());
    let text = |line: &str| Some(line.split_once(&place)?.1.split_once("] ")?.1.to_owned());
    String::from_utf8(output.stdout).unwrap().lines().filter_map(text).collect()
}

#[test]
#[ignore = "another test runs it in a process of its own"]
fn prints_in_every_transform() {
    on_xla(|runtime| {
        let xs = Tensor::new([[1, 2], [3, 4]]);
        xs.i(0).print("first");
        let sums = vmap(&xs, |row| {
            let body = |sum: Tensor, x: Tensor| {
                cond(&x.eq(3), || x.print("three"), || ());
                let sum = sum + x;
                sum.print("sum");
                (sum, ())
            };
            scan(&Tensor::new(0), row, body).0
        });
        let halve = |x: Tensor| {
            x.print("x");
            x.floor_div(2)
        };
        let last = while_loop(&sums.i(1), |x| x.gt(1), halve);
        let slope = grad(&Tensor::new(2f32), |x| {
            let square = recompute(|| {
                x.print("once");
                x * x
            });
            square.with_grad([&square], |gradient, _| {
                gradient.print("gradient");
                [gradient.clone()]
            }) * x
        });
        let steps = runtime.metrics().step_misses;
        assert_eq!(value(&(last + slope)), 13.0);
        assert_eq!(runtime.metrics().step_misses, steps + 1);
    });
}

#[test]
fn lines_come_in_the_order_of_plain_loops() {
    let expected = [
        "first = [1, 2]",
        "row 0, iteration 0: sum = 1",
        "row 0, iteration 1: sum = 3",
        "row 1, iteration 0: three = 3",
        "row 1, iteration 0: sum = 3",
        "row 1, iteration 1: sum = 7",
        "iteration 0: x = 7",
        "iteration 1: x = 3",
        "once = 2.0000",
        "gradient = 2.0000",
    ];
    assert_eq!(printed("prints_in_every_transform"), expected);
}

#[test]
#[ignore = "another test runs it in a process of its own"]
fn prints_at_each_step_and_never_reads() {
    let work = || {
        let mut x = Tensor::new(0) + 0;
        for step in 0..3 {
            x += 1;
            x.print(format_args!("step {step}"));
            mark_step().unwrap();
            println!("[{}:] queued {step}", file!());
        }
    };
    std::thread::spawn(work).join().unwrap();
}

#[test]
fn a_step_does_not_wait_for_its_lines_and_none_is_lost() {
    let expected = ["queued 0", "step 0 = 1", "queued 1", "step 1 = 2", "queued 2", "step 2 = 3"];
    assert_eq!(printed("prints_at_each_step_and_never_reads"), expected);
}

#[test]
#[ignore = "another test runs it in a process of its own"]
fn prints_in_a_long_loop() {
    let count = |x: Tensor| {
        x.print("x");
        x + 1
    };
    on_xla(|_| assert_eq!(value(&while_loop(&Tensor::new(0), |x| x.lt(5_000), count)), 5_000.0));
}

#[test]
fn a_long_while_loop_shows_its_first_iterations_and_its_last() {
    let lines = printed("prints_in_a_long_loop");
    assert_eq!(lines[998..], ["iteration 998: x = 998", "iteration 4999: x = 4999"]);
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: markstep::Result<T>, ending: &str) {
    let Err(Error::Data(message)) = outcome else { panic!("no assertion failed: {outcome:?}") };
    assert!(message.contains(&format!("{}:", marked_line())) && message.ends_with(ending), "{message}");
}

#[test]
fn an_assertion_names_its_line_and_the_first_place_where_it_fails() {
    on_both(|| {
        let xs = Tensor::new([[[1, 1], [1, 1]], [[1, 1], [1, 0]], [[0, 1], [1, 1]]]);
        let check = |(): (), x: Tensor| {
            marked(x.gt(0)).assert("positive");
            ((), x)
        };
        let copy = vmap(&xs, |rows| scan(&(), rows, check).1);
        assert_fails(copy.to_vec::<i32>(), "row 1, iteration 1, element [1]: positive");

        let count = |x: Tensor| {
            marked(x.lt(3_000)).assert("small");
            x + 1
        };
        assert_fails(
            while_loop(&Tensor::new(0), |x| x.lt(5_000), count).item::<i32>(),
            "iteration 3000: small",
        );
    });
}

#[test]
fn an_assertion_holds_where_its_code_does_not_run() {
    on_both(|| {
        let root = |x: &Tensor| {
            let if_positive = || {
                x.gt(0).assert("positive");
                x.sqrt()
            };
            cond(&x.gt(0), if_positive, || x.clone())
        };
        assert_close(&vmap(&Tensor::new([4f32, -1.0]), root), &[2.0, -1.0], 0.0);
        let count_down = |x: Tensor| {
            x.gt(0).assert("positive");
            x - 1
        };
        let ends = vmap(&Tensor::new([3, 0, 1]), |x| while_loop(x, |x| x.gt(0), count_down));
        assert_close(&ends, &[0.0; 3], 0.0);
    });
}

#[test]
fn the_next_step_reports_an_assertion_once() {
    on_xla(|_| {
        marked(Tensor::new(1).gt(2)).assert("greater");
        mark_step().unwrap();
        assert_fails(mark_step(), ": greater");
        mark_step().unwrap();
    });
}

#[test]
fn an_assertion_in_a_scan_leaves_its_gradient_alone() {
    on_both(|| {
        let body = |product: Tensor, x: Tensor| {
            x.gt(0).assert("positive");
            (product * x, ())
        };
        let slopes = grad(&Tensor::new([2f32, 3.0, 4.0]), |xs| scan(&Tensor::new(1f32), xs, body).0);
        assert_close(&slopes, &[12.0, 8.0, 6.0], 0.0);
    });
}

#[test]
fn an_assertion_does_not_see_padding() {
    on_xla(|runtime| {
        let mut compiles = Vec::new();
        for len in [32, 17, 31, 29, 18, 23] {
            let x = Tensor::new(vec![2f32; len]);
            x.gt(1).assert("above 1");
            assert_eq!(value(&x.sum(..)), 2.0 * len as f64);
            compiles.push(runtime.metrics().compiles);
        }
        assert_eq!(compiles[3], compiles[5]);
    });
}

#[test]
fn printing_a_traced_tensor_says_where_it_is_from_and_what_to_do() {
    let message = panic_message(|| vmap(&Tensor::ones(3), |x| println!("{}", marked(x + 1.0))));
    assert!(message.contains(&marked_line()) && message.contains("show it with `print`"), "{message}");
}
