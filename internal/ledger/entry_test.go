package ledger

import (
	"reflect"
	"testing"
)

func FuzzEntry(f *testing.F) {
	piece := Attempt{Range{2, 40, 10}, Content{Digest: 7, CRC: 9, Piece: true}, 1_700_000_000_000}
	f.Add((&entry{
		id: 1, writtenAt: 1_700_000_000_000, readTo: 5, cluster: "cluster", key: producerKey{Partition{"events", 3}, 4001},
		stored: []Progress{{Range: Range{2, 0, 5}, Offset: 100, End: 105}, {Range: Range{2, 5, 35}, Content: piece.Content, Offset: 105, End: 140}},
		plans:  []*Plan{{Pieces: []Attempt{piece}, Floor: 105, InOrder: true}},
	}).encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		e, err := parseEntry(data)
		if err != nil {
			return
		}
		if again, err := parseEntry(e.encode()); err != nil || !reflect.DeepEqual(again, e) {
			t.Fatalf("%+v is written as %+v: %v", e, again, err)
		}
		// Whatever a producer has merged, what it writes next can be read.
		p := &producer{key: e.key, writing: new(writing), stored: []Progress{{Range: Range{2, 0, 50}, End: 120}}, plans: []*Plan{{Pieces: []Attempt{piece}, delivery: 1}}}
		p.writing.id = e.id + 1
		p.merge(e)
		if _, err := parseEntry((&Ledger{journal: new(journal)}).entryOf(p, e.writtenAt).encode()); err != nil {
			t.Fatal(err)
		}
	})
}
